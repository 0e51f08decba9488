"""What each of TRL's three trainers takes from a pack."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from packprep.branches import LABEL
from packprep.errors import ConfigError
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.checks.model_limits import limits_of_model
from packprep.runtime.distributed import wire
from packprep.runtime.hf.evaluation import EvalPlan
from packprep.runtime.hf.preferences.mismatched import mismatched_packs
from packprep.runtime.hf.preferences.padded import Columns, Padded
from packprep.runtime.hf.preferences.replayed import Pack, Replayed, setting
from packprep.runtime.hf.readiness import inner_model, keep_apart
from packprep.runtime.replay.batch import Batch, Step
from packprep.runtime.replay.reader import PackedReader
from packprep.tasks.progress import progress

_REFERENCE = "ref_logps"
_BY_SLOT = "log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs"


def _lacking(reader: PackedReader, name: str) -> Iterator[str]:
    if reader.setup.bundles and name in reader.setup.bundles.incomplete:
        yield f"Only some of the plan's answers have a {name}. Give all of them one, or none."


class Reward(Replayed):
    _gathers_means = True

    def _plan_conflicts(self, reader: PackedReader) -> Iterator[str]:
        yield from super()._plan_conflicts(reader)
        yield from _lacking(reader, "margin")
        if not hasattr(inner_model(self.model), "score"):
            yield "The model has no `score` layer, which scores each token. Use a decoder's."

    def _make_ready(self, model: Any, reader: PackedReader) -> None:
        def scores(batch: Batch) -> torch.Tensor:
            return self._scores(model, batch, torch.arange(len(batch.tokens)))

        keep_apart(model, reader, self.args.device, scores)

    def _answer(self, model: Any, pack: Pack) -> tuple[Columns, Columns]:
        """transformers scores a row at its last token that is not the pad token."""
        rows = pack.rows
        pad_id = inner_model(self.model).config.get_text_config().pad_token_id
        is_real = rows.attention_mask * (rows.input_ids != pad_id)
        lasts = (is_real * torch.arange(is_real.shape[1])).argmax(dim=1)
        slots = [int(path[last]) for path, last in zip(rows.paths, lasts, strict=True)]
        scores = self._scores(model, pack.batch, torch.tensor(slots or [0]))[: len(slots)]
        inputs = {"input_ids": rows.input_ids, "attention_mask": rows.attention_mask}
        if "margin" in rows.values:
            inputs["margin"] = rows.values["margin"][: len(rows) // 2]
        return inputs, {"logits": scores}

    def _scores(self, model: Any, batch: Batch, slots: torch.Tensor) -> torch.Tensor:
        """The model returns one slot's labels. So every slot gets these scores as its labels.

        They then leave through the model's own output, which FSDP and DDP watch.
        """

        def as_labels(layer: Any, inputs: Any, scores: torch.Tensor) -> torch.Tensor:
            return scores[0, slots.to(scores.device), 0].expand(1, scores.shape[1], -1)

        with inner_model(self.model).score.register_forward_hook(as_labels):
            logits: torch.Tensor = model(**batch.as_hf(labels=False)).logits
        return logits.reshape(-1, 1)


class _WithReference(Replayed):
    """`precompute_ref_log_probs` takes the plan's own, or else makes a pass before training."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._precomputed: dict[tuple[str, int, int], torch.Tensor] = {}
        super().__init__(*arguments, **keywords)
        given = self.eval_dataset
        plans = given.values() if isinstance(given, dict) else [given]
        for reader in self.reader, *(plan.reader for plan in plans if isinstance(plan, EvalPlan)):
            if self._needs_pass(reader):
                self._precompute(reader)

    @property
    def _has_reference(self) -> bool:
        return self.ref_model is not None or hasattr(self.model, "peft_config")

    def _uses_stored(self, reader: PackedReader) -> bool:
        values = reader.setup.bundles.values if reader.setup.bundles else []
        return bool(self.args.precompute_ref_log_probs) and _REFERENCE in values

    def _needs_pass(self, reader: PackedReader) -> bool:
        return not (self._has_reference or self._uses_stored(reader))

    def _precompute_ref_logps(self, dataset: Any, *others: Any) -> Any:
        if dataset is self._stand_in:
            return dataset
        return super()._precompute_ref_logps(dataset, *others)

    def _precompute(self, reader: PackedReader) -> None:
        refuse(self._plan_conflicts(reader))
        keep_apart(self.model, reader, self.args.device)
        with progress("Reference log-probabilities", "steps", len(reader)) as advance:
            for index in range(len(reader)):
                step = reader[index]
                for pack in (self._pack(reader, step, number) for number in range(len(step))):
                    self._precomputed[pack.place] = self._run_reference(pack).cpu()
                advance(1)

    def _plan_conflicts(self, reader: PackedReader) -> Iterator[str]:
        yield from super()._plan_conflicts(reader)
        if self._uses_stored(reader):
            yield from _lacking(reader, _REFERENCE)
        if self._needs_pass(reader) and (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            yield (
                "precompute_ref_log_probs cannot run a sharded model before training. Pass a "
                "ref_model, or give the corpus the columns of reference log-probabilities."
            )

    def _make_ready(self, model: Any, reader: PackedReader) -> None:
        for one in filter(lambda one: one is not None, (model, self.ref_model)):
            keep_apart(one, reader, self.args.device)

    def _policy(self, model: Any, pack: Pack) -> Columns:
        more = {"output_router_logits": True} if self.aux_loss_enabled else {}
        return _log_probs(model, pack, **more)

    def _inputs(self, rows: Padded) -> Columns:
        names = "input_ids", "attention_mask", "completion_mask"
        return {name: getattr(rows, name).to(self.args.device) for name in names}

    def _reference(self, pack: Pack) -> torch.Tensor:
        """One sum for each row."""
        if self.args.precompute_ref_log_probs and _REFERENCE in pack.rows.values:
            return pack.rows.values[_REFERENCE]
        if self._has_reference:
            return self._run_reference(pack)
        if pack.place not in self._precomputed:
            raise ConfigError(
                "With precompute_ref_log_probs and no ref_model, a plan to evaluate must be given "
                "to the trainer as its eval_dataset."
            )
        return self._precomputed[pack.place]

    def _run_reference(self, pack: Pack) -> torch.Tensor:
        """TRL's method turns adapters off, and applies the options that change a sum."""
        reference = self.model if self.ref_model is None else self.ref_model

        def model(**_: Any) -> SimpleNamespace:
            return SimpleNamespace(**_log_probs(reference, pack))

        with setting(self, calculate_KL=False):
            sums = self.compute_ref_log_probs(model, self._inputs(pack.rows))
        return torch.cat([part for part in sums if part is not None])


def _log_probs(model: Any, pack: Pack, **more: bool) -> Columns:
    inputs = pack.batch.as_hf(labels=False) | {"shift_labels": pack.batch.labels[None]}
    output = model(**inputs, **more, fused_lm_head=True)
    found = {name: output[name] for name in _BY_SLOT if getattr(output, name, None) is not None}
    rows = {name: pack.rows.by_target(values) for name, values in found.items()}
    return rows | ({"aux_loss": output.aux_loss} if more else {})


class Dpo(_WithReference):
    def _answer(self, model: Any, pack: Pack) -> tuple[Columns, Columns]:
        outputs = self._policy(model, pack)
        chosen, rejected = self._reference(pack).tensor_split(2)
        reference = {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        return self._inputs(pack.rows) | reference, outputs


class Kto(_WithReference):
    """A pair counts as two answers, as in TRL."""

    _takes_pairs = False
    _sampling = "sequential"
    _divergence: torch.Tensor | None = None  # of the step that is under way

    @contextmanager
    def _while_made(self, args: Any) -> Iterator[None]:
        """TRL refuses batches of one row. A pack has several."""
        with super()._while_made(args), ExitStack() as stack:
            if args is not None and args.per_device_train_batch_size == 1:
                stack.enter_context(setting(args, per_device_train_batch_size=2))
            yield

    def _plan_conflicts(self, reader: PackedReader) -> Iterator[str]:
        yield from super()._plan_conflicts(reader)
        yield from _lacking(reader, LABEL)
        if not reader.setup.bundles or LABEL not in reader.setup.bundles.values:
            yield "KTO needs answers to avoid, and the plan has none. Plan pairs or labelled rows."
        if self.calculate_KL and not self._has_reference:
            yield (
                "KTO's loss needs the reference model at every step, for its KL term. Set "
                "precompute_ref_log_probs=False, or pass a ref_model."
            )

    @contextmanager
    def _in_step(
        self, model: Any, step: Step, reader: PackedReader | None = None
    ) -> Iterator[None]:
        divergence = self._estimate(model, step, reader or self.reader) if self.calculate_KL else 0
        known = torch.full((1,), divergence, dtype=torch.float32, device=self.args.device)
        with setting(self, _divergence=known), super()._in_step(model, step, reader):
            yield

    def _estimate(self, model: Any, step: Step, reader: PackedReader) -> float:
        """The mean over the step's mismatched rows, on all ranks."""
        limits = reader.config.longest_piece, limits_of_model(self.model).context
        longest = min(filter(None, (*limits, self.args.max_length)))
        batches, rows = mismatched_packs([Padded(batch, False) for batch in step], longest)
        total = 0.0
        with torch.no_grad(), self.compute_loss_context_manager():
            for batch in batches:
                pack = Pack(self._on_device(batch), Padded(batch, False), ("", 0, 0))
                own = _log_probs(model, pack)["log_probs"].sum(dim=1)
                total += float((own - self._run_reference(pack)).sum())
        sums = wire.all_gather(reader.setup.job.dp_cp, np.array([total, rows])).sum(axis=0)
        return float(sums[0] / max(sums[1], 1))

    def _compute_kl_logps(self, model: Any, batch: Any) -> Any:
        if self._divergence is None:
            return super()._compute_kl_logps(model, batch)
        return self._divergence

    def _answer(self, model: Any, pack: Pack) -> tuple[Columns, Columns]:
        outputs = self._policy(model, pack)
        inputs = {"label": pack.rows.values[LABEL] > 0, "ref_logps": self._reference(pack)}
        return self._inputs(pack.rows) | inputs | {"ref_KL_logps": torch.zeros(())}, outputs
