"""Megatron-Core's configuration and groups, in our terms."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from packprep.config import MAX_SEQ_LEN, PlanConfig
from packprep.errors import ConfigError
from packprep.model_cost import ModelCost
from packprep.runtime.groups import ParallelGroups
from packprep.runtime.job import Job, size_of

_DYNAMIC = "default_dynamic_cp"


def groups_of(pg_collection: Any) -> ParallelGroups:
    """Without a collection, Megatron's own groups if it has made any."""
    if pg_collection is None:
        state = sys.modules.get("megatron.core.parallel_state")
        ready = state and state.model_parallel_is_initialized()
        return ParallelGroups.from_megatron() if ready else ParallelGroups()
    names = "dp_cp", "cp", "tp", "pp"
    groups = {name: getattr(pg_collection, name, None) for name in names}
    groups["dp_cp"] = groups["dp_cp"] or getattr(pg_collection, "dp", None)
    return ParallelGroups(**groups)


def step_config(
    config: Any, pg_collection: Any, job: Job, settings: Mapping[str, Any]
) -> PlanConfig:
    """`settings` are `PlanConfig` fields that Megatron has no name for."""

    def setting(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    if not (per_rank := setting("max_seqlen_per_dp_cp_rank")):
        raise ConfigError("config.max_seqlen_per_dp_cp_rank is not set. Set it to a rank's tokens.")
    ranks, dp_group = size_of(job.dp_cp), getattr(pg_collection, "dp", None)
    cp = setting("context_parallel_size") or 1
    if cp_group := groups_of(pg_collection).cp:
        cp = size_of(cp_group)
    elif dp_group:
        cp = ranks // size_of(dp_group)
    if not cp or ranks % cp:
        raise ConfigError(f"CP {cp} does not divide the {ranks} ranks for DP and CP. Pass dp_cp.")
    name = setting("sequence_packing_scheduler") or "balanced"
    name = str(getattr(name, "value", name))
    dynamic = ranks > 1 and bool(name == _DYNAMIC or setting("dynamic_context_parallel"))
    vpp = (setting("virtual_pipeline_model_parallel_size") or 1) if job.pp else 1
    fields = {
        "seq_len": per_rank * cp,
        "dp": ranks // cp,
        "cp": cp,
        "tp": size_of(job.tp),
        "pp": size_of(job.pp),
        "vpp": vpp,
        "micro_batch_group": setting("microbatch_group_size_per_vp_stage") if vpp > 1 else None,
        "sequence_parallel": bool(job.tp and setting("sequence_parallel")),
        "scheduler": "balanced" if name == _DYNAMIC else name,
        "dynamic_cp": dynamic,
        "min_cp": (setting("min_dynamic_context_parallel_size") or 1) if dynamic else 1,
        "max_sample_len": MAX_SEQ_LEN if dynamic and per_rank * ranks > 2 * MAX_SEQ_LEN else None,
        "max_samples_per_pack": setting("thd_max_packed_sequences"),
        "global_batch_size": 1,  # `schedule_step` puts in each step's own
    }
    allowed = "sync", "model", "crossover", "launch_cost", "cp_exchange", "pad_multiple"
    if unknown := sorted(set(settings) - set(allowed)):
        raise ConfigError(f"{unknown[0]}= is not a setting. Use any of {', '.join(allowed)}.")
    if isinstance(settings.get("model"), str):
        settings = {**settings, "model": _model_named(settings["model"])}
    return PlanConfig(**fields, **settings)


@cache
def _model_named(name: str) -> ModelCost:
    from packprep.model import read_model

    return read_model(name)


def for_reruns(iterator: Iterator[Any]) -> Any:
    """Megatron's training loop accepts only its own wrapper, which it has imported by then."""
    module = sys.modules.get("megatron.core.rerun_state_machine")
    return module.RerunDataIterator(iterator) if module else iterator
