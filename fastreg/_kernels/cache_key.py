"""Keeps torch.compile's caches on disk from serving one release's code to another.

Compiled code calls the kernel ops, whose schemas change between releases. Inductor and AOTAutograd
hash the graph before those calls appear in it, so by themselves they would not notice an upgrade.
"""

from pathlib import Path

from fastreg._kernels import load


def include_release() -> None:
    """Makes the ops library's file name, which is a hash of its sources, part of each cache key.

    Call it while a graph with fastreg's ops is being made: it imports Inductor.
    """
    from torch._inductor import config

    if load.extension is None:
        return
    # Both caches hash this table, which torch keeps for the versions of custom ops. The user's own
    # entries stay, and so does `cache_key_tag`.
    release = {"fastreg": Path(str(load.extension.__file__)).stem}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | release


# Dynamo then calls it while tracing, and leaves it out of the graph.
include_release._dynamo_marked_constant = True  # type: ignore[attr-defined]
