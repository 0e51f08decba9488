"""The settings of a plan, not yet checked, and the sizes that follow from them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from packprep.costs.architecture import Architecture
from packprep.costs.model_cost import Costs, ModelCost, Windows
from packprep.costs.seconds import Price, price_of
from packprep.costs.training import AttentionKernel, GpuName, Kernels, Sharding, Training
from packprep.errors import ConfigError
from packprep.settings.flags import flag
from packprep.settings.grid import GridSizes, Sync
from packprep.settings.ramp import Ramp, parse_ramp
from packprep.settings.scan_config import ScanConfig

Overlong = Literal["error", "drop", "truncate", "split"]
BlendBy = Literal["tokens", "samples"]
LossMean = Literal["token", "sample"]

MICRO_BATCHES = 4
REORDER_STEPS = 8  # the default of --window
# They describe how the model is trained, and so need its architecture.
TRAINING_SETTINGS = "gpu", "sharding", "ep", "recompute", "lora_rank", "kernels", "attention"
# A plan that sets any of these needs format 3. Any other plan does not name them.
RUN_SETTINGS = "after", "after_step", "holdout", "ramp_up", "loss_mean"
_USUAL_SHARDING: dict[Sync, Sharding] = {"micro-batch": "fsdp", "step": "ddp", "pipeline": "zero1"}


@dataclass(frozen=True, kw_only=True)
class PlanFields(ScanConfig, GridSizes):
    """The fields of `PlanConfig`, which adds their checks."""

    seq_len: int
    dp: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    dynamic_cp: bool = False
    min_cp: int = 1
    sequence_parallel: bool = False
    pad_multiple: int = 1
    micro_batches: int | None = None  # becomes 4 without `global_batch_size`
    global_batch_size: int | None = None
    micro_batch_group: int | None = None
    sync: Sync | None = None
    scheduler: str = "balanced"
    max_samples_per_pack: int | None = None
    max_sample_len: int | None = None
    overlong: Overlong = "error"
    model: str | os.PathLike[str] | Mapping[str, Any] | ModelCost | None = None
    crossover: float = Costs.crossover
    launch_cost: float = Costs.launch_cost
    cp_exchange: float = Costs.cp_exchange
    output_share: float = Costs.output_share
    gpu: GpuName | None = None
    sharding: Sharding | None = None
    ep: int = 1
    recompute: bool = False
    lora_rank: int | None = None
    kernels: Kernels = "plain"
    attention: AttentionKernel = "fastest"
    max_drift: float = 1.0
    no_shuffle: bool = False
    window: int | None = None
    epochs: int = 1
    seed: int = 0
    weights: tuple[float, ...] | None = None  # one for each of the corpus's paths
    blend_by: BlendBy = "tokens"
    total_tokens: int | None = None
    total_steps: int | None = None
    lengths: bool = False
    index_only: bool = False
    after: str | None = None  # a plan's folder or URL
    after_step: int | None = None
    holdout: float | None = None  # a count, or a share if it is below 1
    ramp_up: str | None = None  # such as "1:100,2:50". Pairs of numbers are taken too.
    loss_mean: LossMean = "token"
    share_prefixes: bool = False
    max_images_per_pack: int | None = None
    encoder_scale: float | None = None  # a factor on the encoder's cost

    @property
    def ramp(self) -> Ramp:
        return parse_ramp(self.ramp_up) if self.ramp_up else ()

    def is_given(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(PlanFields, name))

    def refuse_any(self, names: Iterable[str], problem: str) -> None:
        for name in filter(self.is_given, names):
            raise ConfigError(f"{flag(name)} {problem}.")

    @property
    def waves(self) -> int:
        """The waves in a token-budget step, and 0 where each step has its own number."""
        return self.micro_batches or 0

    @property
    def packs_per_step(self) -> int:
        """In a token-budget step without dynamic CP."""
        return self.dp * self.waves

    @property
    def limits_drift(self) -> bool:
        """Whether the planner chooses which samples share a step, from the whole corpus."""
        return bool(self.waves) and self.scheduler == "balanced" and not self.no_shuffle

    @property
    def blends(self) -> bool:
        """Whether samples are drawn, so that one may be used several times or not at all."""
        return bool(self.weights or self.total_tokens or self.total_steps)

    @property
    def deals_images(self) -> bool:
        """Whether pieces with images are dealt to any number of steps, and not only placed."""
        return self.limits_drift and not (self.blends or self.ramp_up or self.after)

    @property
    def window_steps(self) -> int:
        return self.window or REORDER_STEPS

    @property
    def sliding_windows(self) -> Windows:
        return self.model.windows if isinstance(self.model, ModelCost) else ()

    @property
    def sync_point(self) -> Sync:
        """Ranks that hold whole weights and all experts need not wait before the step's end."""
        is_loose = self.sharding in ("ddp", "zero1") and self.ep == 1 and self.pp == 1
        return self.sync or ("step" if is_loose else super().sync_point)

    @property
    def architecture(self) -> Architecture | None:
        return self.model.architecture if isinstance(self.model, ModelCost) else None

    @property
    def training(self) -> Training:
        return Training(
            tokens=self.seq_len // self.cp,
            ranks=self.ranks,
            cp=self.cp_sizes[-1],
            tp=self.tp,
            pp=self.pp,
            vpp=self.vpp,
            ep=self.ep,
            wave_multiple=self.wave_multiple,
            sequence_parallel=self.sequence_parallel,
            sharding=self.sharding or _USUAL_SHARDING[self.sync_point],
            recompute=self.recompute,
            lora_rank=self.lora_rank,
            kernels=self.kernels,
            attention=self.attention,
        )

    @property
    def price(self) -> Price | None:
        """What the model's architecture says, before any cost that was given."""
        if not isinstance(self.model, ModelCost) or not self.model.architecture:
            return None
        return price_of(self.model, self.gpu, self.training)

    @property
    def longest_piece(self) -> int:
        return self.max_sample_len or self.largest_capacity
