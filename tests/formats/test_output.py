import json

import pytest

from finfarm.core import RefusedError
from finfarm.formats.output import GrowingList, atomic


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="cannot write"), atomic(tmp_path / "no" / "out.txt"):
        pass


def test_a_growing_list_is_whole_after_every_element(tmp_path):
    path = tmp_path / "out.json"
    growing = GrowingList(str(path))
    for count in (1, 2, 3):
        growing.append({"job": count})
        assert len(json.loads(path.read_text())) == count
    growing.close()
    assert json.loads(path.read_text())[-1] == {"job": 3}
