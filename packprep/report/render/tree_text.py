"""A pack's bundles as trees: each stretch of text once, under the branches that have it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from packprep.branches import LABEL, Branches
from packprep.bundles.wholes import whole_bounds
from packprep.corpus.pieces import PieceTokens
from packprep.corpus.samples import IGNORE
from packprep.ragged import bounds_of
from packprep.report.render.marked_text import Decode, marked, sizes, text_lines
from packprep.schedule import Schedule
from packprep.wording import counted

_DEEPEST = 12  # levels that are indented. A long chat has one for each turn
_CONTEXT = 8  # tokens before a stretch, which decide what its first ones decode to


class _Branch(NamedTuple):
    place: int  # in its bundle
    tokens: np.ndarray
    is_target: np.ndarray  # by token
    common: int  # the tokens that it has in common with the branch before it, in shared slots
    last_label: int
    values: str


def tree_lines(pack: Schedule, tokens: PieceTokens, decode: Decode) -> Iterator[str]:
    assert pack.branches
    branches = list(_branches(pack, pack.branches, tokens))
    for start, stop in pairwise(whole_bounds(pack).tolist()):
        own = branches[start:stop]
        name = f"sample {pack.sample_ids[start]}"
        if pack.sample_offsets[start]:
            name += f", from token {pack.sample_offsets[start]:,}"
        targets = sum(int(one.is_target.sum()) + (one.last_label != IGNORE) for one in own)
        saved = int(pack.branches.shared[start:stop].sum())
        yield (
            f"\n--- {name}: {counted(len(own), 'branch')}, "
            f"{sizes(int(pack.lengths[start:stop].sum()), targets)}"
            + (f"; sharing saves {counted(saved, 'token')}" if saved else "")
        )
        yield from _draw(own, decode)


def _branches(pack: Schedule, branches: Branches, tokens: PieceTokens) -> Iterator[_Branch]:
    ids = tokens.input_ids[:0]
    spans = bounds_of(branches.span_counts)
    for piece, (start, stop) in enumerate(pairwise(bounds_of(pack.lengths).tolist())):
        shared = int(branches.shared[piece])
        ids = np.concatenate([ids[:shared], tokens.input_ids[start:stop]])
        is_target = np.concatenate([np.zeros(shared + 1, bool), tokens.loss_mask[start : stop - 1]])
        for span in range(spans[piece], spans[piece + 1]):
            is_target[branches.span_starts[span] + 1 : branches.span_stops[span] + 1] = True
        known = {name: float(values[piece]) for name, values in branches.values.items()}
        words = [_value(name, value) for name, value in known.items() if not np.isnan(value)]
        index = int(branches.indices[piece])
        last_label = int(tokens.last_labels[piece])
        yield _Branch(index, ids, is_target, shared and shared + 1, last_label, ", ".join(words))


def _value(name: str, value: float) -> str:
    if name == LABEL:
        return "to learn" if value else "to avoid"
    return f"{name} {value:.6g}"


def _draw(bundle: list[_Branch], decode: Decode) -> Iterator[str]:
    """Depth first. A node is some neighbouring branches, from where they left the others."""
    nodes = [(group, 0, 0) for group in _groups(bundle, 0)][::-1]
    while nodes:
        group, first, level = nodes.pop()
        stop = min((branch.common for branch in group[1:]), default=len(group[0].tokens))
        indent = "   " * min(level, _DEEPEST)
        yield f"{indent}+- {_heading(group, first, stop)}"
        if first < stop:
            lead = max(first - _CONTEXT, 0)
            is_target = np.any([branch.is_target[lead:stop] for branch in group], axis=0)
            lines = text_lines(group[0].tokens[lead:stop], is_target, decode, first - lead)
            yield from (f"{indent}   {line}" for line in lines)
        if group[1:]:
            nodes += [(child, stop, level + 1) for child in _groups(group, stop)][::-1]
        elif group[0].last_label != IGNORE:
            following = marked(decode([group[0].last_label]).replace("\n", "\\n"))
            yield f"{indent}   It is cut here. The last slot predicts its next token, {following}."


def _groups(branches: list[_Branch], depth: int) -> list[list[_Branch]]:
    """Those that go on together beyond this depth, in the order of their first places."""
    cuts = [at for at, branch in enumerate(branches) if not at or branch.common <= depth]
    groups = [branches[start:stop] for start, stop in pairwise([*cuts, len(branches)])]
    return sorted(groups, key=lambda group: min(branch.place for branch in group))


def _heading(group: list[_Branch], first: int, stop: int) -> str:
    if len(group) == 1:
        return ": ".join(filter(None, [_names(group), group[0].values]))
    trained = [branch for branch in group if branch.is_target[first:stop].any()]
    is_of_some = 0 < len(trained) < len(group)
    return _names(group) + (f", with targets of {_names(trained)}" if is_of_some else "")


def _names(branches: list[_Branch]) -> str:
    """Such as "branches 0, 2-5"."""
    indices = np.sort([branch.place for branch in branches])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{'branches' if len(branches) > 1 else 'branch'} {', '.join(words)}"
