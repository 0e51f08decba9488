"""KTO's reference point: the divergence of the model on prompts with other rows' answers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from packprep.corpus.samples import IGNORE
from packprep.runtime.checks.leaks import pack_of
from packprep.runtime.hf.preferences.padded import Padded
from packprep.runtime.replay.batch import Batch


def mismatched_packs(packs: Sequence[Padded], longest: int) -> tuple[list[Batch], int]:
    """One for each of a rank's packs in a step, with its prompts, and the number of their rows.

    Each prompt gets the answer from halfway round the step, which is seldom of its own bundle. A
    rank with a lone row has no other answer, and so gives no row.
    """
    rows = [_halves(pack, row) for pack in packs for row in range(len(pack))]
    batches = []
    first = 0
    for pack in packs:
        own = range(first, first + len(pack)) if len(rows) > 1 else range(0)
        pairs = ((rows[row][0], rows[row - len(rows) // 2][1]) for row in own)
        batches.append(_as_batch([torch.cat(pair, dim=1)[:, :longest] for pair in pairs]))
        first += len(pack)
    return batches, len(rows) if len(rows) > 1 else 0


def _halves(pack: Padded, row: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Before its first target, and from there on. Each is its tokens over its mask."""
    length = len(pack.paths[row])
    both = torch.stack([pack.input_ids[row, :length], pack.completion_mask[row, :length]])
    first = int(both[1].argmax()) if both[1].any() else length
    return both[:, :first], both[:, first:]


def _as_batch(rows: list[torch.Tensor]) -> Batch:
    """With no row, it has one token and no target."""
    rows = rows or [torch.zeros(2, 1, dtype=torch.int64)]
    tokens, is_target = torch.cat(rows, dim=1)
    labels = tokens.masked_fill(is_target == 0, IGNORE).roll(-1)
    batch = pack_of([row[0] for row in rows], "cpu")
    return replace(batch, labels=labels, loss_mask=(labels != IGNORE).float())
