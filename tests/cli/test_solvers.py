from tests.cli.commands import NOTED


def test_solvers_says_why_one_declines(finfarm):
    assert "BatchNormCluster" in (listing := finfarm("solvers")[1]) and "False" not in listing
    [line] = [
        line for line in finfarm("solvers", NOTED, "--arch", "gfx90a")[1].splitlines() if "Cluster" in line
    ]
    assert "no thread-block clusters" in line
