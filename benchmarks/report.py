"""Draw docs/performance.svg and print the tables of docs/performance.md, from benchmarks/results/*.csv.

python -m benchmarks.report
"""

import csv
from collections import Counter
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent


def ratios(rows: list[dict], column: str) -> list[float]:
    return [float(row[column]) / float(row["finfarm_us"]) for row in rows]


def table(suites: dict[str, list[dict]]) -> None:
    print("| Suite | Problems | Speed-up | Worst | Best | Losses | Time ÷ floor | Largest workspace |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, rows in suites.items():
        gains = ratios(rows, "best_peer_us")
        print(
            f"| `{name}` | {len(rows)} | **{geometric_mean(gains):.2f}×** | {min(gains):.2f}× | {max(gains):.1f}× "
            f"| {sum(gain < 1 for gain in gains)} | {1 / geometric_mean(ratios(rows, 'floor_us')):.2f} "
            f"| {max(int(row['workspace']) for row in rows) / 1e6:.3g} MB |"
        )
    print(Counter(row["solver"] for rows in suites.values() for row in rows))


def chart(suites: dict[str, list[dict]]) -> None:
    """For each problem, by speed-up: finfarm's time and the floor, as multiples of the best peer's speed."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "finfarm", "font.size": 9})
    figure, panels = plt.subplots(
        -(-len(suites) // 3), 3, figsize=(10, 2.6 * -(-len(suites) // 3)), sharey=True
    )
    for panel, (name, rows) in zip(panels.flat, suites.items(), strict=False):
        gains, rooms = zip(
            *sorted(zip(ratios(rows, "best_peer_us"), ratios(rows, "floor_us"), strict=True)), strict=True
        )
        colours = ["#2a7ab0" if gain >= 1 else "#c8442c" for gain in gains]
        panel.bar(range(len(rows)), [gain - 1 for gain in gains], bottom=1, color=colours, label="finfarm")
        panel.plot(
            [gain / room for gain, room in zip(gains, rooms, strict=True)],
            ".",
            color="#777",
            ms=3,
            label="at the floor",
        )
        panel.axhline(1, color="black", linewidth=0.8, label="best peer")
        panel.set(title=f"{name}: {geometric_mean(gains):.2f}×", xticks=[], yscale="log")
        panel.set_yticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5×", "1×", "2×", "4×", "8×", "16×", "32×"])
        panel.minorticks_off()
    for panel in panels.flat[len(suites) :]:
        panel.remove()
    panels.flat[0].legend(frameon=False, loc="upper left")
    figure.supxlabel("Problems, in order of speed-up", fontsize=9)
    figure.tight_layout()
    figure.savefig(ROOT / "docs/performance.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    paths = sorted((ROOT / "benchmarks/results").glob("bench-*.csv"))
    suites = {
        path.stem.removeprefix("bench-"): list(csv.DictReader(path.read_text().splitlines()))
        for path in paths
    }
    table(suites)
    chart(suites)


if __name__ == "__main__":
    main()
