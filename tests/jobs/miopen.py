"""Small MIOpen databases, and ways into and out of a store."""

import io

from finfarm.formats import parse_problem
from finfarm.jobs.exchange import imports
from finfarm.jobs.exchange.exports import Export
from finfarm.jobs.exchange.selection import Selection
from tests.samples import CONV_KEY

ALGORITHM = "miopenConvolutionFwdAlgoGEMM"
FDB = f"{CONV_KEY}=Slow:2.5,0,{ALGORITHM};Fast:1.5,64,{ALGORITHM}\n"
PERFDB = "2x4x8x8x1x3x3x1x6x2x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF=Fast:-1,2;Untimed:=SUM(A1)\n"
PROBLEM = parse_problem(CONV_KEY)[0].problem


def load(store, text, name="gfx942130", **chip):
    return imports.import_database(store, io.BufferedReader(io.BytesIO(text.encode())), name, **chip)


def dump(store, form, **filters):
    Export(store, Selection(**filters)).write(form, out := io.StringIO())
    return out.getvalue()
