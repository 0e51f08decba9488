"""Train on a plan with torchtitan."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from packprep.corpus.vocabulary import vocabulary_conflicts
from packprep.errors import ConfigError
from packprep.plan.stored import Plan
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.even import EvenSteps, most_micro_batches
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.skips import Skips, SkipSteps
from packprep.runtime.required import require

require("torchtitan")

from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts  # noqa: E402

__all__ = ["on_plan"]


def on_plan(
    config: Any,
    plan: str | os.PathLike[str],
    *,
    eval_plan: str | os.PathLike[str] | None = None,
    skip_steps: SkipSteps = (),
) -> Any:
    """A trainer's finished config, with the plan's data and the plan's size of a step."""
    stored = Plan(plan)
    settings = stored.manifest.settings
    step_tokens = settings.seq_len * settings.dp * most_micro_batches(stored)
    skips = Skips.of(skip_steps, stored.manifest.counts.steps)
    refuse(_conflicts(config, stored, step_tokens, skips))
    plans = [stored, Plan(eval_plan)] if eval_plan else [stored]
    pieces = config.dataloader.max_num_documents and max(
        one.manifest.peak_pieces or one.peak_pieces() for one in plans
    )
    loader = PlanLoader.Config(
        plan=os.fspath(plan),
        skips=str(skips),
        max_num_documents=pieces,
        num_mtp_layers=config.dataloader.num_mtp_layers,
    )
    training = replace(config.training, num_tokens_per_train_step=step_tokens)
    validator = _validator(config, plans[1], loader) if eval_plan else config.validator
    return replace(config, dataloader=loader, training=training, validator=validator)


def _validator(config: Any, plan: Plan, loader: "PlanLoader.Config") -> Any:
    """It runs each of the plan's micro-batches once."""
    if config.validator is None:
        raise ConfigError("eval_plan= needs a validator in the config, which says when to run it.")
    parallelism = config.parallelism
    together = parallelism.num_pp_microbatches if parallelism.pipeline_parallel_degree > 1 else 1
    batches = plan.manifest.counts.steps * most_micro_batches(plan)
    if (
        batches % together
        or plan.manifest.settings.seq_len != Plan(loader.plan).manifest.settings.seq_len
    ):
        raise ConfigError("The eval_plan is for another layout. Use the plan's own holdout.")
    own = replace(loader, plan=str(plan.folder), skips="", evaluates=True)
    return replace(config.validator, steps=batches // together, dataloader=own)


def _conflicts(config: Any, plan: Plan, step_tokens: int, skips: Skips) -> Iterator[str]:
    manifest = plan.manifest
    training = config.training
    if manifest.settings.dynamic_cp:
        yield "torchtitan has one CP size. Plan without --dynamic-cp."
    if training.num_tokens_per_microbatch_per_dp_rank != manifest.settings.seq_len:
        yield (
            "num_tokens_per_microbatch_per_dp_rank is not the plan's --seq-len, "
            f"{manifest.settings.seq_len:,}. Make them equal."
        )
    if training.num_tokens_per_train_step not in (-1, step_tokens):
        yield f"The plan's steps have {step_tokens:,} slots. Leave num_tokens_per_train_step out."
    steps = manifest.first_step + manifest.counts.steps - skips.count
    if training.steps > steps:
        earlier = ", with those before it" if manifest.chain else ""
        yield f"The plan has only {steps:,} steps{earlier}. Set training.steps to that."
    if training.max_context_length < manifest.settings.longest_piece:
        yield (
            f"A piece may have {manifest.settings.longest_piece:,} tokens, above "
            f"max_context_length. Plan with --max-sample-len {training.max_context_length}."
        )
    yield from vocabulary_conflicts(manifest.needs, getattr(config.model, "vocab_size", None))


class PlanLoader(BaseDataLoader):
    """Whole packs of one shape. torchtitan cuts them for CP itself."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        plan: str
        skips: str = ""
        evaluates: bool = False
        repeat: bool = False  # the validator sets it, and stops in time itself

    def __init__(
        self, config: Config, *, dp_world_size: int, dp_rank: int, max_context_length: int, **_: Any
    ) -> None:
        self._context = max_context_length
        self.max_num_documents = config.max_num_documents
        self._depth = config.num_mtp_layers
        reader = PackedReader(
            config.plan,
            dp_rank=dp_rank,
            dp_size=dp_world_size,
            cp_layout="whole",
            fixed_shapes=True,
            skip_steps=Skips.parse(config.skips).spans,
        )
        if reader.config.capacity != reader.config.seq_len:
            raise ConfigError("The plan's packs are aligned to less than --seq-len. Round that.")
        self._steps = EvenSteps(reader, config.evaluates)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for _, batch in self._steps.batches():
            slots = {"positions": self._positions(batch), "padding_mask": batch.padding_mask}
            targets, routed = get_mtp_token_counts(
                target_mask=batch.loss_mask.bool(), num_mtp_layers=self._depth, **slots
            )
            yield TokenizedTrainingMicrobatch(
                input=batch.tokens,
                labels=batch.labels,
                loss_token_counts=targets if self._depth else targets[0],
                routing_token_counts=routed,
                **slots,
            )

    def _positions(self, batch: Batch) -> torch.Tensor:
        """torchtitan has room only for padding that restarts once in each context."""
        is_dummy = batch.sample_ids[batch.piece_ids] < 0
        return batch.position_ids.where(~is_dummy, (is_dummy.cumsum(0) - 1) % self._context)

    def state_dict(self) -> dict[str, Any]:
        return self._steps.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps.load_state_dict(state_dict)
