"""What `explain` returns."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Site(NamedTuple):
    place: str  # the module that makes the call, or else the line
    steps: tuple[str, ...]  # such as ("batch_norm", "add", "relu")
    reason: str | None = None  # why it is left as it was


@dataclass
class Explanation:
    """Printing it gives a summary."""

    fused: list[Site] = field(default_factory=list)  # each runs as one fastreg op
    left: list[Site] = field(default_factory=list)
    graph_breaks: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for title, sites in ("Fused", self.fused), ("Left as it was", self.left):
            places = defaultdict(list)
            for site in sites:
                because = f", because {site.reason}" if site.reason else ""
                places[" + ".join(site.steps) + because].append(site.place)
            lines.append(f"{title}: {len(sites)}")
            for what, where in places.items():
                shown = ", ".join(where[:3]) + ", ..." * (len(where) > 3)
                lines.append(f"{len(where):5} {what} ({shown})")
        if self.graph_breaks:
            lines.append("Nothing is fused across a graph break, or in code that Dynamo skips:")
            lines += [f"      {reason}" for reason in self.graph_breaks]
        return "\n".join(lines)
