from tests.cli.commands import NOTED


def test_solvers_says_why_one_declines(finfarm):
    assert "BatchNormCluster" in (listing := finfarm("solvers")[1]) and "False" not in listing
    lines = finfarm("solvers", NOTED, "--arch", "gfx90a")[1].splitlines()
    [line] = [line for line in lines if "BatchNormCluster" in line.split()]
    assert "no thread-block clusters" in line
