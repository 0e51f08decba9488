"""What the planner and the simulator know of a run: small types, derived once from its config.

The planner often asks "what if": with no pipeline, with one pack a step, with equal groups. It
changes these types for that, and never the user's config.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from packprep.branches import Parts
from packprep.costs.model_cost import Costs
from packprep.settings.config import PlanConfig
from packprep.settings.grid import Grid
from packprep.settings.plan_fields import REORDER_STEPS, BlendBy, Overlong
from packprep.settings.ramp import Ramp


@dataclass(frozen=True, kw_only=True, slots=True)
class StepKind:
    """A step has either a token budget of `waves` full waves, or a count of `samples`."""

    waves: int  # 0 with a sample count, where each step has its own number
    samples: int  # 0 with a token budget
    scheduler: str
    max_drift: float
    no_shuffle: bool
    reorder_limit: int | None  # --window

    @property
    def chooses_samples(self) -> bool:
        """Whether the planner decides which samples share a step, and not their order alone."""
        return bool(self.waves) and self.scheduler == "balanced"

    @property
    def limits_drift(self) -> bool:
        """Whether it chooses them from the whole corpus."""
        return self.chooses_samples and not self.no_shuffle

    @property
    def reorder_steps(self) -> int:
        """With `no_shuffle`, the steps within which a sample may move."""
        return self.reorder_limit or REORDER_STEPS


@dataclass(frozen=True, kw_only=True, slots=True)
class BlendGoal:
    """How much to draw from each source. With nothing set, each sample is used once an epoch."""

    weights: tuple[float, ...] | None = None
    blend_by: BlendBy = "tokens"
    total_tokens: int | None = None
    total_steps: int | None = None

    @property
    def is_set(self) -> bool:
        return bool(self.weights or self.total_tokens or self.total_steps)


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    grid: Grid
    costs: Costs
    steps: StepKind
    blend: BlendGoal
    overlong: Overlong
    max_sample_len: int | None
    epochs: int
    seed: int
    ramp: Ramp = ()
    # Only for a user's own scheduler, which is called with the public settings.
    config: PlanConfig = field(compare=False, repr=False)
    # Of a corpus with bundles. They go with the lengths: to plan only some, call `of_samples`.
    parts: Parts | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, config: PlanConfig) -> Self:
        def same_named(kind: Any) -> Any:
            return kind(**{entry.name: getattr(config, entry.name) for entry in fields(kind)})

        return cls(
            grid=replace(same_named(Grid), sync=config.sync_point),
            costs=Costs(
                crossover=config.crossover,
                launch_cost=config.launch_cost,
                cp_exchange=config.cp_exchange,
                output_share=config.output_share if config.pp > 1 else 0.0,
                windows=config.sliding_windows,
            ),
            steps=StepKind(
                waves=config.waves,
                samples=config.global_batch_size or 0,
                scheduler=config.scheduler,
                max_drift=config.max_drift,
                no_shuffle=config.no_shuffle,
                reorder_limit=config.window,
            ),
            blend=same_named(BlendGoal),
            overlong=config.overlong,
            max_sample_len=config.max_sample_len,
            epochs=config.epochs,
            seed=config.seed,
            ramp=config.ramp,
            config=config,
        )

    @property
    def has_length(self) -> bool:
        """Whether the settings say how long the run is."""
        return bool(self.epochs > 1 or self.blend.total_tokens or self.blend.total_steps)

    @property
    def packs_per_step(self) -> int:
        """In a token-budget step without dynamic CP."""
        return self.grid.dp * self.steps.waves

    @property
    def wave_unit(self) -> int:
        """Every step has a multiple of this many waves."""
        return self.steps.waves or self.grid.wave_multiple

    @property
    def longest_piece(self) -> int:
        return self.max_sample_len or self.grid.largest_capacity

    def of_samples(self, samples: np.ndarray) -> Self:
        return replace(self, parts=self.parts.of_samples(samples)) if self.parts else self

    def of_pieces(self, lengths: np.ndarray, squares: np.ndarray | None) -> Self:
        """For pieces that are cut already. `parts.squares` is then by their numbers."""
        return self if squares is None else replace(self, parts=Parts.whole(lengths, squares))

    def with_steps(self, **changes: Any) -> Self:
        return replace(self, steps=replace(self.steps, **changes))

    def with_step_size(self, size: int) -> Self:
        """In samples or in waves, whichever its steps are counted in."""
        return self.with_steps(samples=size) if self.steps.samples else self.with_steps(waves=size)

    def with_attention_times(self, factor: float) -> Self:
        """With attention that is this many times as dear."""
        return replace(self, costs=replace(self.costs, crossover=self.costs.crossover / factor))

    def with_groups_of(self, size: int) -> Self:
        """Without dynamic CP. A piece may then be as long as a pack."""
        return replace(self, grid=self.grid.with_groups_of(size), max_sample_len=None)

    def as_one_wave(self, packs: int) -> Self:
        """Token-budget steps of a single wave of this many packs, with no pipeline."""
        grid = replace(self.grid.without_pipeline(), dp=packs, micro_batch_group=None)
        return replace(self, grid=grid).with_steps(waves=1)
