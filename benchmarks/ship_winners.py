"""Write the winners that ship with finfarm, from a database that was tuned on GPUs.

python -m benchmarks.ship_winners DATABASE
"""

import argparse
from pathlib import Path

from finfarm.db import Store
from finfarm.jobs.find.neighbours import SHIPPED, ship

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("--out", type=Path, default=SHIPPED)
    arguments = parser.parse_args()
    if not arguments.database.is_file():
        parser.error(f"there is no {arguments.database}")
    with Store(arguments.database) as store:
        print(f"{ship(store, arguments.out)} problems in {arguments.out}")
