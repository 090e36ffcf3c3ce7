import pytest


@pytest.mark.slow
def test_doctor_finds_what_is_broken_and_goes_on(finfarm):
    assert finfarm("doctor")[0] == 0
    status, report, _ = finfarm("doctor", "--db", __file__, "--json")
    assert (status, [check["name"] for check in report["checks"] if not check["ok"]]) == (1, ["database"])
