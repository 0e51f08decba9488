"""TRL's loss and metrics, on outputs that were computed on packs.

Its `compute_loss` runs once for each pack, on this rank alone, for the gradient. It runs once more
for each step, on all of the step's rows, for the metrics. Those are then what one padded batch of
the step's samples would give.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from packprep.runtime.distributed import wire
from packprep.runtime.distributed.messages import Message
from packprep.runtime.hf.planned import OnPlan
from packprep.runtime.hf.preferences.padded import Columns, Padded, join_columns
from packprep.runtime.replay.batch import Batch, Step
from packprep.runtime.replay.reader import PackedReader

_PACK = "packprep_pack"
_BY_PAIR = "margin", "ref_chosen_logps", "ref_rejected_logps"


class Pack(NamedTuple):
    batch: Batch  # on the device
    rows: Padded
    place: tuple[str, int, int]  # its plan's id, its step and its micro-batch


class Replayed(OnPlan):
    """A step's loss is the mean over its pairs, or over its answers, on all ranks."""

    _takes_pairs = True
    _gathers_means = False  # whether the numbers that TRL gathers are means over a rank's rows
    _answered: list[tuple[Columns, Columns]]  # the inputs and outputs of this step's packs

    def _answer(self, model: Any, pack: Pack) -> tuple[Columns, Columns]:
        """Run the model. Returns the inputs that TRL's collator would give, and the outputs."""
        raise NotImplementedError

    def _prepare_dataset(self, dataset: Any, *others: Any) -> Any:
        return dataset if dataset is self._stand_in else super()._prepare_dataset(dataset, *others)

    @contextmanager
    def _while_made(self, args: Any) -> Iterator[None]:
        """TRL writes its own choice over "auto", and it would then look like the user's."""
        is_auto = getattr(args, "pad_to_multiple_of", "auto") == "auto"
        yield
        if is_auto:
            self.args.pad_to_multiple_of = "auto"

    def _loss_conflicts(self) -> Iterable[str]:
        return self._plan_conflicts(self.reader)

    def _plan_conflicts(self, reader: PackedReader) -> Iterator[str]:
        setup = reader.setup
        if self._takes_pairs and not (setup.bundles and setup.bundles.are_pairs):
            yield (
                "This trainer needs every sample to be a pair, and the plan has others. Plan rows "
                "with 'chosen' and 'rejected', and without --column."
            )
        if setup.has_row_weights or reader.config.loss_mean == "sample":
            yield (
                "This trainer's loss knows no weights. Plan with --loss-mean token, and with "
                "--ignore-key for a row's weight."
            )
        if setup.run.grid.cp > 1:
            yield "This trainer needs whole answers on one rank. Plan without CP."

    def _pack(self, reader: PackedReader, step: Step, micro_batch: int) -> Pack:
        batch = step[micro_batch]
        place = reader.setup.plan_id, step.index, micro_batch
        return Pack(self._on_device(batch), Padded(batch, self._takes_pairs), place)

    @contextmanager
    def _in_step(
        self, model: Any, step: Step, reader: PackedReader | None = None
    ) -> Iterator[None]:
        self._answered = []
        yield
        self._add_metrics(reader or self.reader)

    def _train_on(self, model: Any, step: Step, micro_batch: int) -> torch.Tensor:
        assert step.branches
        self.current_gradient_accumulation_steps = 1
        pack = self._pack(self.reader, step, micro_batch)
        share = len(pack.rows) * self.reader.setup.run.grid.ranks / step.branches
        return self._backward(model, {_PACK: lambda: (pack, share)}, None)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        if _PACK not in inputs:
            return super().compute_loss(model, inputs, *others, **keywords)
        pack, share = inputs[_PACK]()  # behind a function, the Trainer leaves it as it is
        return self._mean_loss(model, pack) * share

    def _mean_loss(self, model: Any, pack: Pack) -> torch.Tensor:
        inputs, outputs = self._answer(model, pack)
        inputs = {name: column.to(self.args.device) for name, column in inputs.items()}
        self._answered.append((inputs, {name: part.detach() for name, part in outputs.items()}))
        if not len(pack.rows):  # a filler still takes part in the backward pass
            return 0 * torch.stack([part.float().sum() for part in outputs.values()]).sum()
        aside = {"_metrics": defaultdict(lambda: defaultdict(list)), "_total_train_tokens": 0}
        with setting(self, **aside):
            return self._replay(inputs, outputs, _Gathering(self.accelerator, None, None))

    def _add_metrics(self, reader: PackedReader) -> None:
        inputs, outputs = (
            join_columns(parts, self._takes_pairs, _BY_PAIR)
            for parts in zip(*self._answered, strict=True)
        )
        self._answered = []
        repeats = len(inputs["input_ids"]) if self._gathers_means else None
        with torch.no_grad():
            self._replay(
                inputs, outputs, _Gathering(self.accelerator, reader.setup.job.dp_cp, repeats)
            )

    def _replay(self, inputs: Columns, outputs: Columns, accelerator: "_Gathering") -> torch.Tensor:
        def model(**_: Any) -> SimpleNamespace:
            return SimpleNamespace(**outputs)

        with setting(self, accelerator=accelerator, precompute_ref_logps=True):
            loss: torch.Tensor = super().compute_loss(model, dict(inputs))
        return loss

    def _start_evaluation(self, reader: PackedReader) -> None:
        self._eval_sums = np.zeros(2)  # of the rows' losses, and their number

    def _evaluate_on(self, model: Any, reader: PackedReader, step: Step) -> None:
        with self._in_step(model, step, reader):
            for number in range(len(step)):
                pack = self._pack(reader, step, number)
                self._eval_sums += (
                    float(self._mean_loss(model, pack)) * len(pack.rows),
                    len(pack.rows),
                )

    def _end_evaluation(self, reader: PackedReader, name: str) -> dict[str, float]:
        total, rows = wire.all_gather(reader.setup.job.dp_cp, self._eval_sums).sum(axis=0)
        return {name: float(total / rows)}


@contextmanager
def setting(trainer: Any, **values: Any) -> Iterator[None]:
    """Give it these attributes for a while."""
    before = {name: getattr(trainer, name, None) for name in values}
    vars(trainer).update(values)
    try:
        yield
    finally:
        vars(trainer).update(before)


class _Gathering:
    """An accelerator that gathers over a group whose ranks differ in their numbers of rows.

    With `repeats`, a lone float is a mean over so many rows, and counts that often.
    """

    def __init__(self, accelerator: Any, group: Any, repeats: int | None) -> None:
        self._accelerator = accelerator
        self._group = group
        self._repeats = repeats

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(tensor.detach())
        if self._group is None:
            return own
        if self._repeats is not None and tensor.dim() == 0 and tensor.is_floating_point():
            own = own.repeat(self._repeats)
        values = (own.float() if own.is_floating_point() else own).cpu().numpy()
        every = wire.gather(self._group, Message(arrays={"values": values}))
        return torch.from_numpy(np.concatenate([one.arrays["values"] for one in every]))

    gather_for_metrics = gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)
