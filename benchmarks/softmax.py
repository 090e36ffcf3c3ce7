"""Tune the kernel of examples/softmax.py on the local GPU, and time it beside torch.softmax.

    python -m benchmarks.softmax [--db PATH] [ROWSxCOLUMNS]...

Shapes that the database has already are only timed again.
"""

import argparse
from pathlib import Path

import finfarm
from benchmarks.suite import measure
from examples.softmax import Softmax
from finfarm.sdk import DType


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["2048x1024", "512x4096"])
    parser.add_argument("--db", type=Path)
    options = parser.parse_args()
    shapes = [map(int, shape.split("x")) for shape in options.shapes]
    problems = [
        Softmax(rows, columns, dtype) for rows, columns in shapes for dtype in (DType.FP32, DType.FP16)
    ]
    for error in finfarm.tune(*problems, db=options.db).errors:
        raise SystemExit(error.message)
    for row in measure(problems, options.db):
        print(
            "{command}: {finfarm_us} µs, torch.softmax {best_peer_us} µs, floor {floor_us} µs".format(**row)
        )


if __name__ == "__main__":
    main()
