from tests.cli.commands import NOTED


def test_solvers_says_why_one_declines(finfarm):
    assert "BatchNormCluster" in finfarm("solvers")[1]
    [line] = [
        line for line in finfarm("solvers", NOTED, "--arch", "gfx90a")[1].splitlines() if "Cluster" in line
    ]
    assert "no thread-block clusters" in line
