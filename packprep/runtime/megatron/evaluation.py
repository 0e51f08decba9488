"""Megatron's own `evaluate`, on a plan and with a loss for each source."""

import os
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch

from packprep.errors import ConfigError
from packprep.plan.manifest import read_manifest
from packprep.runtime.checks.model_limits import Limits
from packprep.runtime.distributed.job import Job
from packprep.runtime.megatron.saved import Replay
from packprep.runtime.replay.batch import Batch, changed_slots
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.slots import pack_places
from packprep.runtime.replay.source_losses import metric_names, source_sums
from packprep.storage.files import locate

_TOLERANCE = 1e-3  # between Megatron's sum of a micro-batch's losses and ours


class Evaluation:
    """While it `is_running`, it stands in for `wrap_data_iterator`."""

    def __init__(self, plan: str | os.PathLike[str]) -> None:
        self.is_running = False
        self.steps = read_manifest(locate(plan)).counts.steps
        self._plan = plan
        self._replay: Replay | None = None
        self._next = 0
        self._batches: Iterator[Batch] = iter(())

    def next_step(
        self, config: Any, job: Job, options: dict[str, Any], limits: Limits, device: Any
    ) -> tuple[Any, int, float, float]:
        if self._replay is None:
            self._replay = Replay(PackedReader(self._plan, **options), limits, evaluates=True)
        result = self._replay.next_step(config, job, self._next, device)
        self._batches = iter(self._replay.step)
        self._next += 1
        return result

    def run(self, evaluate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.is_running = True
        self._next = 0
        try:
            return evaluate(*arguments, **keywords)
        finally:
            self.is_running = False

    def by_source(self, forward_step: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward_step)
        def step(*arguments: Any, **keywords: Any) -> Any:
            output, loss_func = forward_step(*arguments, **keywords)
            return output, partial(self._loss, loss_func) if self.is_running else loss_func

        return step

    def _loss(self, loss_func: Callable[..., Any], output: torch.Tensor, **keywords: Any) -> Any:
        """Only the last stage calls it, once for each micro-batch in turn."""
        assert self._replay
        setup = self._replay.reader.setup
        *values, report = loss_func(output, **keywords)
        batch = next(self._batches)
        if len(setup.source_names) == 1:
            return *values, report
        places = pack_places(batch.cu_seqlens_padded.diff().cpu().numpy(), batch.cp_size, "zigzag")
        own = torch.from_numpy(places).chunk(batch.cp_size)[setup.rank % batch.cp_size]
        losses = output.flatten()[: len(own)]  # Megatron's own padding comes after these
        sums = source_sums(changed_slots(batch, own), losses, len(setup.source_names)).float()
        if not torch.isclose(sums[:, 0].sum(), values[0].float(), rtol=_TOLERANCE):
            raise ConfigError(
                "The loss function does not sum the model's losses over the batch's mask, so "
                "they cannot be told apart by source. Evaluate a plan of one source."
            )
        rows = zip(metric_names(setup.source_names), sums, setup.source_samples, strict=True)
        return *values, report | {f"lm loss/{name}": row for name, row, count in rows if count}
