"""A table and a chart from the saved rows, which are JSON objects, one on each line."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

# Beside fastreg's default: a copy of the same bytes, stock PyTorch, and fastreg's other back ends.
COLUMNS = ["copy", "eager", "plain", "compile", "fused", "torchvision", "kornia", "grid", "triton"]


@dataclass
class Row:
    hardware: str
    family: str
    case: str
    bytes: int
    stock: list[str]
    seconds: dict[str, list[float]]  # each contender's quartiles
    memory: dict[str, int] = field(default_factory=dict)  # bytes, by column

    def ratio(self, name: str) -> float:
        return self.seconds[name][1] / self.seconds["ours"][1]

    @property
    def speedup(self) -> float:
        return min(map(self.ratio, self.stock))

    def cells(self, columns: list[str], memory: list[str], rated: bool) -> list[str]:
        low, median, high = self.seconds["ours"]
        rate = f"{self.bytes / median / 1e9:.0f}" if self.bytes else ""
        ratios = [f"{self.ratio(name):.2f}x" if name in self.seconds else "" for name in columns]
        time = [f"{median * 1e6:.{int(median < 1e-5)}f}", f"{(high - low) / median:.0%}"]
        megabytes = [f"{self.memory[k] / 1e6:.0f}" if k in self.memory else "" for k in memory]
        return [self.case, *time, *[rate] * rated, *ratios, *megabytes]


def append(rows: list[Row], path: Path) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(asdict(row)) + "\n" for row in rows)


def read(path: Path) -> tuple[str, dict[str, list[Row]]]:
    """The hardware, and the rows of each family. Of a case that ran twice, the later row counts."""
    rows = [Row(**json.loads(line)) for line in path.read_text().splitlines()]
    families: dict[str, list[Row]] = {}
    for row in {(row.family, row.case): row for row in rows}.values():
        families.setdefault(row.family, []).append(row)
    return "; ".join(dict.fromkeys(row.hardware for row in rows)), families


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def table(hardware: str, families: dict[str, list[Row]], worst_first: bool) -> str:
    """Markdown. The others are given as their time over fastreg's, and memory in MB."""
    cases = [(family, row) for family, rows in families.items() for row in rows]
    if worst_first:
        cases.sort(key=lambda case: case[1].speedup)
    columns = [name for name in COLUMNS if any(name in row.seconds for _, row in cases)]
    rates = ["GB/s"] * any(row.bytes for _, row in cases)
    memory = list(dict.fromkeys(name for _, row in cases for name in row.memory))
    lines = [hardware, ""]
    lines += markdown(
        ["Family", "Case", "us", "Spread", *rates, *columns, *memory],
        [[family, *row.cells(columns, memory, bool(rates))] for family, row in cases],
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
