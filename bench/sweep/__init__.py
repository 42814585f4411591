"""Benchmark cases that are drawn from a seed, so that nobody has tuned to them.

A family is a function of a `Draw`. It makes its choices, and returns a function that builds the
`Race`: listing cases allocates nothing.
"""

from bench.sweep import attention, augment, layers, training
from bench.sweep.draw import Draw

FAMILIES = {
    layers.dropout: 5,
    layers.masks: 1,
    layers.drop_path: 1,
    layers.batch_norm: 8,
    attention.attention: 3,
    training.sgd: 3,
    training.adamw: 3,
    training.compiled: 1,
    training.early_stopping: 0.3,
    augment.augment: 2,
}


def case(seed, index, scale=1):
    """Its family, description, thread count, and the function that builds it."""
    draw = Draw(f"{seed}/{index}", scale)
    (family,) = draw.random.choices(list(FAMILIES), list(FAMILIES.values()))
    threads = draw.pick({"1thread": 1, "2threads": 2}, [1, 3])
    build = family(draw)
    return family.__name__, "-".join(filter(None, [f"c{index:03}", *draw.words])), threads, build
