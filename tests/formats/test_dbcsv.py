import pytest

from finfarm.formats.dbcsv import read_csv
from tests.samples import CONV_KEY

ALGORITHM = "miopenConvolutionFwdAlgoGEMM"


def read(delimiter, time):
    header = ["arch", "num_cu", "key", "solver", "time_ms", "workspace", "algorithm"]
    cells = ["gfx942", "304", CONV_KEY, "Gemm", f'"{time}"', "0", ALGORITHM]
    [row] = read_csv(map(delimiter.join, (header, cells)), "saved.csv")
    return row


@pytest.mark.parametrize(("delimiter", "time"), [(",", "1.25"), ("\t", "1.25"), (";", "1.25"), (";", "1,25")])
def test_a_spreadsheets_separators(delimiter, time):
    assert read(delimiter, time).values == {"Gemm": f"1.25,0,{ALGORITHM}"}


@pytest.mark.parametrize(("delimiter", "time"), [(",", "1,250"), (";", "1.250,5"), (",", "1.25 ms")])
def test_a_doubtful_time_is_refused_by_its_column(delimiter, time):
    fault = read(delimiter, time)
    assert (fault.where, fault.message) == ("saved.csv:2", f"time_ms must be a number, not {time!r}")
