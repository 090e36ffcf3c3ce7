from tests.cli.commands import CONV


def test_campaigns_and_diff(finfarm, card, tmp_path):
    def served_ms():
        return finfarm("find", CONV, "--arch", "gfx942", "--json")[1]["results"][0]["best"]["time_ms"]

    finfarm("tune", CONV, "--exhaustive", "--campaign", "may")
    card.slowdown = 1.25
    finfarm("tune", CONV, "--exhaustive", "--campaign", "june")
    finfarm("tune", CONV, "--exhaustive", "--db", tmp_path / "other.db")
    for new in ("june", tmp_path / "other.db"):
        status, out, _ = finfarm("diff", "may", new)
        assert status == 1 and "+25.0%" in out
    assert finfarm("diff", "june", "may")[0] == finfarm("diff", "may", "june", "--tolerance", "30")[0] == 0

    assert served_ms() is None
    for change, expected in [("--serve=may", 1), ("--serve=june", 1.25), ("--withdraw=june", 1)]:
        assert finfarm("campaigns", change)[0] == 0
        assert served_ms() == expected
