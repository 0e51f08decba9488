"""Megatron-Core's configuration and groups, in our terms."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from packprep.costs.model_cost import ModelCost
from packprep.errors import ConfigError
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.distributed.groups import ParallelGroups
from packprep.runtime.distributed.job import Job, size_of
from packprep.runtime.megatron.padding import Padding
from packprep.runtime.replay.tensors import Device, find_device
from packprep.settings.config import PlanConfig
from packprep.settings.grid import MAX_SEQ_LEN
from packprep.settings.run import Run
from packprep.wording import counted

_DYNAMIC = "default_dynamic_cp"
_KEYWORDS = "scheduler", "sync", "model", "crossover", "launch_cost", "cp_exchange", "pad_multiple"


@dataclass
class _MicroBatches(Iterator[dict[str, torch.Tensor]]):
    """Unlike a list's iterator, it can be given the attribute `send_back`."""

    batches: Iterator[dict[str, torch.Tensor]]

    def __next__(self) -> dict[str, torch.Tensor]:
        return next(self.batches)


def groups_of(pg_collection: Any) -> ParallelGroups:
    """Without a collection, Megatron's own groups if it has made any."""
    if pg_collection is None:
        state = sys.modules.get("megatron.core.parallel_state")
        ready = state and state.model_parallel_is_initialized()
        return ParallelGroups.from_megatron() if ready else ParallelGroups()
    if isinstance(pg_collection, DeviceMesh):
        return ParallelGroups.from_mesh(pg_collection)
    groups = {name: getattr(pg_collection, name, None) for name in ("cp", "tp", "pp")}
    groups["dp_cp"] = setting(pg_collection, "dp_cp_gtp_remat", "dp_cp", "dp")
    if not any(hasattr(pg_collection, name) for name in (*groups, "dp")):
        raise ConfigError(
            f"pg_collection is {pg_collection!r}. Pass Megatron's, or ParallelGroups."
        )
    return ParallelGroups(**groups)


def setting(holder: Any, *names: str) -> Any:
    """The first of these attributes that is set, or None. Megatron's releases differ in them."""
    return next(filter(None, (getattr(holder, name, None) for name in names)), None)


def pack_limits(config: Any, job: Job) -> tuple[int | None, int | None]:
    """A rank's tokens and a pack's pieces, less what Megatron's next call adds as padding."""
    padding = Padding.of(config, size_of(job.tp))
    tokens = padding.limit
    pieces = padding.sequences or setting(config, "thd_max_packed_sequences")
    if tokens and padding.multiple:
        return tokens - tokens % padding.multiple, pieces and pieces - 1
    return tokens, pieces


def online_run(config: Any, pg_collection: Any, job: Job, keywords: Mapping[str, Any]) -> Run:
    """Check a user's settings as a `PlanConfig`, which is also what their scheduler is given.

    `keywords` are the fields that Megatron has no name for, or no such value.
    """
    per_rank, most_pieces = pack_limits(config, job)
    refuse([*gradient_conflicts(config, job), *_missing_groups(config, job)])
    if not per_rank:
        raise ConfigError("config.max_seqlen_per_dp_cp_rank is not set. Set it to a rank's tokens.")
    ranks = size_of(job.dp_cp)
    cp = _cp_size(config, pg_collection, ranks)
    name = setting(config, "sequence_packing_scheduler") or "balanced"
    name = str(getattr(name, "value", name))
    dynamic = ranks > 1 and bool(name == _DYNAMIC or setting(config, "dynamic_context_parallel"))
    vpp = (setting(config, "virtual_pipeline_model_parallel_size") or 1) if job.pp else 1
    unknown = sorted(set(keywords) - set(_KEYWORDS))
    if unknown:
        raise ConfigError(f"{unknown[0]}= is not a setting. Use any of {', '.join(_KEYWORDS)}.")
    if isinstance(keywords.get("model"), str | os.PathLike):
        keywords = {**keywords, "model": _model_named(os.fspath(keywords["model"]))}
    keywords = {"scheduler": "balanced" if name == _DYNAMIC else name, **keywords}
    checked = PlanConfig(
        seq_len=per_rank * cp,
        dp=ranks // cp,
        cp=cp,
        tp=size_of(job.tp),
        pp=size_of(job.pp),
        vpp=vpp,
        micro_batch_group=setting(config, "microbatch_group_size_per_vp_stage")
        if vpp > 1
        else None,
        sequence_parallel=bool(job.tp and setting(config, "sequence_parallel")),
        dynamic_cp=dynamic,
        min_cp=(setting(config, "min_dynamic_context_parallel_size") or 1) if dynamic else 1,
        max_sample_len=MAX_SEQ_LEN if dynamic and per_rank * ranks > 2 * MAX_SEQ_LEN else None,
        max_samples_per_pack=most_pieces,
        global_batch_size=1,  # steps go by sample count, and `schedule_step` puts in each one's
        **keywords,
    )
    return Run.of(checked)


def _cp_size(config: Any, pg_collection: Any, ranks: int) -> int:
    """The groups say it, or else the config."""
    cp_group = groups_of(pg_collection).cp
    dp_group = setting(pg_collection, "dp_gtp_remat", "dp")
    cp = setting(config, "context_parallel_size") or 1
    if cp_group or dp_group:
        cp = size_of(cp_group) if cp_group else ranks // size_of(dp_group)
    if not cp or ranks % cp:
        raise ConfigError(f"CP {cp} does not divide the {ranks} ranks for DP and CP. Pass dp_cp.")
    return cp


def _missing_groups(config: Any, job: Job) -> Iterator[str]:
    """The groups give the layout, so a size that only the config has would be ignored."""
    sizes = {"pipeline_model_parallel_size": size_of(job.pp)}
    if getattr(config, "sequence_parallel", False):  # otherwise TP does not change the packs
        sizes["tensor_model_parallel_size"] = size_of(job.tp)
    for name, size in sizes.items():
        wanted = getattr(config, name, None) or size
        if wanted != size:
            yield (
                f"config.{name} is {wanted}, and its group has {counted(size, 'rank')}. Pass that "
                "group in pg_collection."
            )


@cache
def _model_named(name: str) -> ModelCost:
    from packprep.costs.model import read_model

    return read_model(name)


def gradient_conflicts(config: Any, job: Job) -> Iterator[str]:
    """Settings under which the gradient would depend on the packing, each with its remedy."""
    if not getattr(config, "calculate_per_token_loss", True):
        yield (
            "Without calculate_per_token_loss, Megatron averages the micro-batches' mean losses, "
            "so the gradient would depend on the packing. Pass --calculate-per-token-loss."
        )
    if job.pp and not getattr(config, "variable_seq_lengths", True):
        yield "Packs differ in length, and stages must be told. Set variable_seq_lengths=True."
    if getattr(config, "moe_expert_capacity_factor", None) is not None:
        yield (
            "With moe_expert_capacity_factor, the tokens that experts drop would depend on the "
            "packing. Leave it out."
        )


def default_device(given: Device) -> torch.device:
    return find_device("cuda" if given is None and torch.cuda.is_initialized() else given)


def as_iterator(batches: list[dict[str, torch.Tensor]]) -> Any:
    """Megatron's training loop accepts only its own wrapper, which it has imported by then."""
    module = sys.modules.get("megatron.core.rerun_state_machine")
    iterator = _MicroBatches(iter(batches))
    return module.RerunDataIterator(iterator) if module else iterator
