"""Loading a checkpoint whose groups `param_groups` made up to release 0.2.2.

Those releases put more parameters among the weights. A checkpoint knows a parameter only by its
position, so `param_groups` notes in its groups which ones have moved, and from where.
"""

from collections import Counter, defaultdict
from typing import Any

from fastreg.optim._options import Group

# A group's role, and each newcomer's index in it, former role and former index.
Moves = tuple[str, tuple[tuple[int, str, int], ...]]
# A parameter's group, and its index in it.
Position = tuple[int, int]

# The roles in the order of their groups, each with the options that it turns off.
EXEMPTIONS: dict[str, dict[str, Any]] = {
    "weights": {},
    "no max-norm": {"max_norm": None},
    "spared": {"weight_decay": 0.0, "l1": 0.0, "max_norm": None},
}
_ROLES = list(EXEMPTIONS)
# The optimizer takes this key out of a group: torch.distributed.checkpoint refuses a checkpoint
# that lacks any key of the live groups.
MOVES = "moves"
# This one stays, where the groups' sizes do not tell a new checkpoint from an old one.
_REGROUPED = "regrouped"


def note_moves(groups: dict[str, Group], roles: list[tuple[str, str]]) -> None:
    """`roles` has each parameter's former and present role, in the model's order."""
    former_sizes: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    moved = defaultdict(list)
    for former, role in roles:
        if former != role:
            moved[role].append((sizes[role], former, former_sizes[former]))
        former_sizes[former] += 1
        sizes[role] += 1
    if not moved:
        return
    same_sizes = sorted(former_sizes.values()) == sorted(sizes.values())
    for role, group in groups.items():
        group[MOVES] = (role, tuple(moved[role]))
        if same_sizes:
            group[_REGROUPED] = True


def regroup(saved: list[Group], ours: list[Group], moves: dict[int, Moves]) -> list[Group]:
    """An old checkpoint's groups in the arrangement of `ours`. Any others are returned as they are.

    `moves` has the notes of our groups, by each group's index.
    """
    if not moves or any(MOVES in group or _REGROUPED in group for group in saved):
        return saved
    sizes = [len(group["params"]) for group in saved]
    by_name = any(isinstance(key, str) for group in saved for key in group["params"])
    fits = sizes == [len(group["params"]) for group in ours]
    former = _former_groups(ours, moves)
    if fits and by_name:
        regrouped = _fill_options(saved, ours)
    elif fits and not any(_REGROUPED in group for group in ours):
        return saved
    elif sizes == [len(positions) for positions in former]:
        regrouped = _rearrange(saved, ours, former)
    else:
        return saved
    for k, (role, _) in moves.items():
        kept = [*EXEMPTIONS[role], _REGROUPED]
        regrouped[k] |= {name: ours[k][name] for name in kept if name in ours[k]}
    return regrouped


def _former_groups(ours: list[Group], moves: dict[int, Moves]) -> list[list[Position]]:
    """The groups as they were, with each parameter given by its present position."""
    # An optimizer may have the groups of several calls of `param_groups`, and others beside them.
    calls: list[dict[str, int]] = []
    previous = len(_ROLES)
    for k in range(len(ours)):
        role = moves[k][0] if k in moves else _ROLES[0]
        if _ROLES.index(role) <= previous:
            calls.append({})
        calls[-1][role] = k
        previous = _ROLES.index(role) if k in moves else len(_ROLES)

    former = []
    for call in calls:
        members: dict[str, list[Position]] = defaultdict(list)
        returning = []
        for role, k in call.items():
            moved = moves[k][1] if k in moves else ()
            newcomers = {index for index, _, _ in moved}
            stayers = [(k, i) for i in range(len(ours[k]["params"])) if i not in newcomers]
            if stayers or not moved:
                members[role] = stayers
            returning += [(place, source, (k, index)) for index, source, place in moved]
        for place, source, position in sorted(returning):
            members[source].insert(place, position)
        former += [members[role] for role in _ROLES if role in members]
    return former


def _rearrange(saved: list[Group], ours: list[Group], former: list[list[Position]]) -> list[Group]:
    """A group takes its options from the last saved group that has any of its parameters."""
    keys: dict[Position, Any] = {}
    options: dict[int, Group] = {}
    for group, positions in zip(saved, former, strict=True):
        keys.update(zip(positions, group["params"], strict=True))
        options.update({k: group for k, _ in positions})
    return [
        options.get(k, group) | {"params": [keys[k, i] for i in range(len(group["params"]))]}
        for k, group in enumerate(ours)
    ]


def _fill_options(saved: list[Group], ours: list[Group]) -> list[Group]:
    """`set_optimizer_state_dict` arranges the parameters by name.

    It gives the options of a group that was split to the last part only. The other parts take the
    schedule from the group after them, and keep their own regularizers.
    """
    filled = [dict(group) for group in saved]
    for k in reversed(range(len(saved) - 1)):
        if saved[k].keys() == {"params"}:
            regularizers = {name: ours[k][name] for name in EXEMPTIONS["spared"]}
            filled[k] = filled[k + 1] | regularizers | saved[k]
    return filled
