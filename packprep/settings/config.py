"""`PlanConfig`: the settings of a plan, checked."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass, fields, replace
from numbers import Real
from typing import Any, Self

from packprep.costs.model_cost import ModelCost
from packprep.costs.training import AttentionKernel, GpuName, Kernels, Sharding
from packprep.errors import ConfigError
from packprep.settings.conflicts import find_conflicts
from packprep.settings.given_costs import (
    COSTS,
    given_costs,
    own_costs,
    read_local_model,
    settled_costs,
    with_costs_of,
)
from packprep.settings.grid import MAX_SEQ_LEN, Sync
from packprep.settings.plan_fields import (
    MICRO_BATCHES,
    RUN_SETTINGS,
    BlendBy,
    LossMean,
    Overlong,
    PlanFields,
)
from packprep.settings.ramp import parse_ramp, ramp_text
from packprep.settings.scan_config import INT32_MAX, invalid, is_number, without_unset

IDLE_EXCHANGE = "--cp-exchange has no effect without --cp or --dynamic-cp."

_RANGES = {
    "seq_len": (1, MAX_SEQ_LEN),
    "dp": (1, INT32_MAX),
    "cp": (1, INT32_MAX),
    "tp": (1, INT32_MAX),
    "pp": (1, 1024),
    "vpp": (1, 1024),
    "ep": (1, INT32_MAX),
    "lora_rank": (1, 2**16),
    "min_cp": (1, INT32_MAX),
    "pad_multiple": (1, INT32_MAX),
    "micro_batches": (1, INT32_MAX),
    "global_batch_size": (1, INT32_MAX),
    "micro_batch_group": (1, INT32_MAX),
    "max_samples_per_pack": (1, INT32_MAX),
    "max_sample_len": (1, INT32_MAX),
    "max_images_per_pack": (1, INT32_MAX),
    "window": (1, INT32_MAX),
    "epochs": (1, 2**16),
    "seed": (0, 2**64 - 1),
    "total_tokens": (1, 2**62),
    "total_steps": (1, INT32_MAX),
    "after_step": (0, 2**62),
}
_COST_RANGES = {
    "crossover": (1, math.inf),
    "launch_cost": (0, 1e9),
    "cp_exchange": (0, 1e3),
    "output_share": (0, 1),
}
_SWITCHES = (
    *("sequence_parallel", "dynamic_cp", "no_shuffle", "lengths", "index_only", "recompute"),
    "share_prefixes",
)


@dataclass(frozen=True, kw_only=True)
class PlanConfig(PlanFields):
    """Every setting that changes a plan: the flags of `packprep plan`, as fields.

    A `model` on the disk is read when the config is made, and the costs that it gives are filled
    in, but for those that were given. One on the hub is read when the config is first used to plan.
    """

    # The model and the costs of the config that this one is made from. `dataclasses.replace`
    # passes every field again, and only this tells which of them its caller has changed.
    _inherited: InitVar[Mapping[str, Any] | None] = None

    def __post_init__(self, _inherited: Mapping[str, Any] | None) -> None:
        inherited = _inherited or {}
        if self.micro_batches is None and self.global_batch_size is None:
            object.__setattr__(self, "micro_batches", MICRO_BATCHES)
        object.__setattr__(self, "model", read_local_model(self.model))
        given = given_costs(self, inherited)
        self._check_values()
        conflicts = find_conflicts(self)
        is_new = "cp_exchange" in given and self.cp_exchange != inherited.get("cp_exchange")
        if is_new and self._exchanges_nothing:
            conflicts.append(f"{IDLE_EXCHANGE} Change that, or leave --cp-exchange out.")
        if conflicts:
            raise ConfigError("\n".join(conflicts))
        for name, value in settled_costs(self, given).items():
            object.__setattr__(self, name, value)
        costs = {name: getattr(self, name) for name in ("model", *COSTS)}
        object.__setattr__(self, "_inherited", costs | {"given": given})

    @property
    def has_idle_exchange(self) -> bool:
        """Whether `cp_exchange` is set, other than by a model, where nothing is exchanged."""
        return "cp_exchange" in own_costs(self) and self._exchanges_nothing

    @property
    def _exchanges_nothing(self) -> bool:
        usual = PlanConfig.cp_exchange, getattr(self.model, "cp_exchange", None)
        return self.cp == 1 and not self.dynamic_cp and self.cp_exchange not in usual

    def to_json(self) -> dict[str, Any]:
        settings = without_unset({field.name: getattr(self, field.name) for field in fields(self)})
        for name in RUN_SETTINGS:
            if not self.is_given(name):
                del settings[name]
        if math.isinf(self.max_drift):
            settings["max_drift"] = "inf"  # JSON has no infinity
        model = self.model
        if isinstance(model, ModelCost):
            settings["model"] = with_costs_of(self, model).plain_json()
            if model.architecture:
                settings["model_details"] = model.to_json()
        return settings

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        """The costs stay as they were stored, whatever this release would make of the model."""
        values = {**settings, "max_drift": float(settings["max_drift"])}
        model = values.pop("model_details", None) or values.get("model")
        values["model"] = ModelCost.from_json(model) if model else None
        return cls(**values, _inherited=values)

    def _check_values(self) -> None:
        self._check_scan_values()
        for name, (least, most) in _RANGES.items():
            if getattr(self, name) is not None or getattr(PlanConfig, name, 0) is not None:
                self._check_whole(name, least, most)
        for name, (least, below) in _COST_RANGES.items():
            value = getattr(self, name)
            if not is_number(value, Real) or not least <= value < below:
                limit = "finite" if math.isinf(below) else f"below {below:,.0f}"
                raise invalid(name, f"at least {least} and {limit}", value)
        if not is_number(self.max_drift, Real) or not self.max_drift > 0:
            raise invalid("max_drift", "above 0, or inf for no limit", self.max_drift)
        for name in (*COSTS, "max_drift"):
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.encoder_scale is not None:
            if not is_number(self.encoder_scale, Real) or not 0 < self.encoder_scale <= 1000:
                raise invalid("encoder_scale", "above 0 and at most 1,000", self.encoder_scale)
            object.__setattr__(self, "encoder_scale", float(self.encoder_scale))
        for name in _SWITCHES:
            self._check_switch(name)
        self._check_choice("overlong", Overlong)
        self._check_choice("blend_by", BlendBy)
        self._check_choice("kernels", Kernels)
        self._check_choice("attention", AttentionKernel)
        if isinstance(self.gpu, str):
            object.__setattr__(self, "gpu", self.gpu.lower())
        for name, kind in ("sync", Sync), ("gpu", GpuName), ("sharding", Sharding):
            if getattr(self, name) is not None:
                self._check_choice(name, kind)
        if not isinstance(self.scheduler, str):
            raise invalid("scheduler", "a scheduler's name", self.scheduler)
        if self.weights is not None:
            weights = tuple(self.weights) if isinstance(self.weights, Iterable) else ()
            if not weights or not all(is_number(w, Real) and 0 < w < math.inf for w in weights):
                raise invalid("weights", "a number above 0 for each source", self.weights)
            object.__setattr__(self, "weights", tuple(map(float, weights)))
        self._check_run_values()

    def _check_run_values(self) -> None:
        self._check_choice("loss_mean", LossMean)
        if self.after is not None:
            if not isinstance(self.after, str | os.PathLike) or not os.fspath(self.after):
                raise invalid("after", "a plan's folder or URL", self.after)
            object.__setattr__(self, "after", os.fspath(self.after))
        if self.ramp_up is not None:
            object.__setattr__(self, "ramp_up", ramp_text(parse_ramp(self.ramp_up)))
        size = self.holdout
        if size is not None:
            if not is_number(size, Real) or not (
                0 < size < 1 or (0 < size < 2**53 and size % 1 == 0)
            ):
                raise invalid("holdout", "a number of samples, or a share below 1", size)
            object.__setattr__(self, "holdout", float(size) if size < 1 else int(size))


def ready_to_plan(config: PlanConfig) -> PlanConfig:
    """With the costs of a model on the hub, which making the config did not fetch."""
    if not isinstance(config, PlanConfig):
        raise ConfigError(
            f"The config must be a PlanConfig, not {type(config).__name__}. Make one, such as "
            "PlanConfig(seq_len=8192)."
        )
    if not isinstance(config.model, str):
        return config
    from packprep.costs.model import read_model

    return replace(config, model=read_model(config.model))
