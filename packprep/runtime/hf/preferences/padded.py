"""A pack's branches as the rows of a padded batch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import pad

from packprep.runtime.replay.batch import Batch

Columns = dict[str, torch.Tensor]  # each with a row for each branch, or for each pair


class Padded:
    """Of a batch on the host. With `as_pairs`, all chosen rows come before all rejected ones."""

    def __init__(self, batch: Batch, as_pairs: bool) -> None:
        self.order = torch.arange(len(batch.branch_pieces))
        if as_pairs:
            self.order = self.order.view(-1, 2).T.flatten()
        pieces = batch.branch_pieces[self.order]
        every_path = _paths(batch)
        self.paths = [torch.from_numpy(every_path[piece]) for piece in pieces.tolist()]
        self.values = {name: known[self.order] for name, known in batch.branch_values.items()}

        self._slots, target_pieces = batch.targets()
        row_of_piece = torch.zeros_like(batch.sample_ids)
        row_of_piece[pieces] = torch.arange(len(pieces))
        self._places = row_of_piece[target_pieces], batch.position_ids[self._slots]
        # One column more, for the label of a cut branch's last slot.
        self._shape = len(pieces), max(map(len, self.paths), default=1) + 1
        self.input_ids, self.attention_mask, self.completion_mask = torch.zeros(
            (3, *self._shape), dtype=torch.int64
        )
        for row, path in enumerate(self.paths):
            self.input_ids[row, : len(path)] = batch.tokens[path]
            self.attention_mask[row, : len(path)] = 1
        self.input_ids[:, 1:][self._places] = batch.labels[self._slots]
        self.completion_mask[:, 1:][self._places] = 1

    def __len__(self) -> int:
        return len(self.paths)

    def by_target(self, by_slot: torch.Tensor) -> torch.Tensor:
        """Each row's values at its targets, and zeros elsewhere. It is differentiable."""
        device = by_slot.device
        rows = by_slot.new_zeros(self._shape[0], self._shape[1] - 1)
        places = tuple(indices.to(device) for indices in self._places)
        return rows.index_put(places, by_slot.flatten()[self._slots.to(device)])


def _paths(batch: Batch) -> list[np.ndarray]:
    """For each piece, the slots of its branch, without padding."""
    sizes = batch.cu_seqlens.diff().tolist()
    if batch.tree:
        pairs = zip(batch.tree.paths, batch.tree.shared, sizes, strict=False)
        return [path[: shared + size] for path, shared, size in pairs]
    spans = pairwise(batch.cu_seqlens_padded.tolist())
    return [np.arange(start, start + size) for (start, _), size in zip(spans, sizes, strict=True)]


def join_columns(parts: Sequence[Columns], as_pairs: bool, by_pair: Sequence[str]) -> Columns:
    """Several padded batches as one. The columns `by_pair` have one row for both answers."""
    joined = {}
    for name in parts[0]:
        columns = [part[name] for part in parts]
        if columns[0].dim() == 0:
            joined[name] = torch.stack(columns).mean()
            continue
        if columns[0].dim() == 2:
            width = max(column.shape[1] for column in columns)
            columns = [pad(column, (0, width - column.shape[1])) for column in columns]
        if as_pairs and name not in by_pair:
            halves = [column.tensor_split(2) for column in columns]
            columns = [chosen for chosen, _ in halves] + [rejected for _, rejected in halves]
        joined[name] = torch.cat(columns)
    return joined
