"""The mean loss of a target, over all ranks: in all, and in each source."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from packprep.runtime.distributed import wire
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.reader import PackedReader
from packprep.wording import printable

_SLOTS = 1024  # at a time, since a whole pack's logits in float32 can take tens of gigabytes


class SourceLosses:
    """Weights do not count. The sums stay on the device until they are asked for."""

    def __init__(self, reader: PackedReader) -> None:
        self._names = metric_names(reader.sources)
        self._group = reader.setup.job.dp_cp
        self._sums: torch.Tensor | None = None

    def add(self, batch: Batch, token_losses: torch.Tensor) -> None:
        sums = source_sums(batch, token_losses, len(self._names))
        self._sums = sums if self._sums is None else self._sums + sums

    def take(self, name: str) -> dict[str, float]:
        """By `name`, and with several sources by `name/source`. Every rank calls it.

        A source that had no target is left out. The sums then start again.
        """
        own = np.zeros((len(self._names), 2))
        if self._sums is not None:
            own += self._sums.cpu().numpy()
        self._sums = None
        sums = wire.all_gather(self._group, own).sum(axis=0)
        rows = {name: sums.sum(axis=0)}
        if len(self._names) > 1:
            rows |= {f"{name}/{source}": row for source, row in zip(self._names, sums, strict=True)}
        return {key: float(total / count) for key, (total, count) in rows.items() if count}


def source_sums(batch: Batch, token_losses: torch.Tensor, sources: int) -> torch.Tensor:
    """For each source, the sum of its losses and its number of targets."""
    exact = torch.float32 if token_losses.device.type == "mps" else torch.float64
    mask = batch.loss_mask.to(token_losses.device)
    if batch.tree:  # a target counts for each branch that has it
        mask = torch.bincount(batch.targets()[0], minlength=len(mask)).to(mask)
    losses = token_losses.detach().flatten().where(mask > 0, 0) * mask
    slot_sources = batch.source_ids[batch.piece_ids].clamp(min=0).to(mask.device)
    values = torch.stack([losses.to(exact), mask.to(exact)], dim=1)
    return values.new_zeros(sources, 2).index_add_(0, slot_sources, values)


def token_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """One for each slot, and 0 where it has no target."""
    flat = logits.reshape(len(labels), -1)
    parts = zip(flat.split(_SLOTS), labels.to(flat.device).split(_SLOTS), strict=True)
    return torch.cat([cross_entropy(part.float(), own, reduction="none") for part, own in parts])


def metric_names(sources: Sequence[str]) -> list[str]:
    """The last part of each path. Where that is not enough, the source's number is added."""
    names = [printable(source.rstrip("/").rpartition("/")[2]) for source in sources]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}-{n}" for n, name in enumerate(names)]
