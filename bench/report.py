"""A table and a chart from the rows that pytest-benchmark saved."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    family: str
    case: str
    seconds: float
    spread: float  # the interquartile range, as a share of the median
    bytes: int
    copy: float | None
    peers: dict[str, float]

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.seconds


def read(path: Path) -> tuple[str, dict[str, list[Row]]]:
    """The hardware, and the rows of each family."""
    saved = json.loads(path.read_text())
    families: dict[str, list[Row]] = {}
    for entry in saved["benchmarks"]:
        info, stats = entry["extra_info"], entry["stats"]
        row = Row(
            entry["group"],
            entry["param"] or entry["name"].removeprefix("test_"),
            stats["median"] / info["repeats"],
            stats["iqr"] / stats["median"],
            info["bytes"],
            info["copy"],
            info["peers"],
        )
        families.setdefault(row.family, []).append(row)
    return saved["machine_info"]["fastreg"], families


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def table(hardware: str, families: dict[str, list[Row]]) -> str:
    """Markdown. Peers and the copy floor are given as their time over fastreg's."""
    columns = ["eager", "compile", "fused"]
    lines = [hardware, ""]
    lines += markdown(
        ["Family", "Case", "us", "Spread", "GB/s", "copy", *columns],
        [
            [
                row.family,
                row.case,
                f"{row.seconds * 1e6:.0f}",
                f"{row.spread:.0%}",
                f"{row.bytes / row.seconds / 1e9:.0f}" if row.bytes else "",
                *(
                    f"{time / row.seconds:.2f}x" if time else ""
                    for time in [row.copy, *map(row.peers.get, columns)]
                ),
            ]
            for rows in families.values()
            for row in rows
        ],
    )
    lines += [""]
    lines += markdown(
        ["Against the fastest stock way", "Cases", "Geometric mean", "Worst", "Best"],
        [
            [name, str(len(rows)), *(f"{v:.2f}x" for v in (mean_speedup(rows), min(s), max(s)))]
            for name, rows in families.items()
            for s in [[row.speedup for row in rows]]
        ],
    )
    return "\n".join(lines)


def markdown(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "| " + " | ".join(map(str.ljust, cells, widths)) + " |"
        for cells in [header, ["-" * width for width in widths], *rows]
    ]


def chart(hardware: str, families: dict[str, list[Row]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.4 + 0.36 * len(families)), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(families.values()):
        mean = mean_speedup(rows)
        axes.barh(place, mean - 1, left=1, height=0.6, color="#9ecae1")
        axes.plot([row.speedup for row in rows], [place] * len(rows), ".", color="#08519c")
    labels = [f"{name}  {mean_speedup(rows):.1f}x" for name, rows in families.items()]
    axes.set_yticks(range(len(families)), labels)
    axes.invert_yaxis()
    axes.set_xscale("log")
    best = max(row.speedup for rows in families.values() for row in rows)
    ticks = [tick for tick in (1, 2, 3, 5, 10, 20, 50, 100, 200, 500) if tick < 1.3 * best]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("speed over the fastest stock way (bar: geometric mean; dot: one case)")
    figure.suptitle(hardware, fontsize=9)
    figure.savefig(path, dpi=110)
