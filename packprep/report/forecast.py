"""What a run takes in hours and memory, and what it gains over the common ways to pack."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from packprep.costs.gpus import GPUS
from packprep.costs.memory import USABLE, Memory, peak_memory
from packprep.costs.model_cost import ModelCost
from packprep.plan.manifest import Manifest, Simulated
from packprep.settings.config import PlanConfig

# Four in five published runs that were not fitted lie within the first, and every tracked peak
# within the second. `docs/benchmarks.md` has the rows.
TIME_ERROR = 0.2
MEMORY_ERROR = 0.1


@dataclass(frozen=True, kw_only=True)
class Forecast:
    seconds: float | None  # known with --gpu, or from a calibration
    tokens: int
    memory: Memory
    usable_gib: float | None  # known with --gpu

    @property
    def lacking_gib(self) -> float:
        return max(self.memory.total - self.usable_gib, 0.0) if self.usable_gib else 0.0

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "peak_memory_gib": self.memory.total,
            "memory_gib": asdict(self.memory),
        }
        figures["memory_error"] = MEMORY_ERROR
        if self.usable_gib:
            figures |= {"usable_memory_gib": self.usable_gib, "fits": not self.lacking_gib}
        if self.seconds:
            figures["hours"] = self.seconds / 3600
            figures["tokens_per_second"] = self.tokens / self.seconds
            figures["hours_error"] = TIME_ERROR
        return figures


def forecast(config: PlanConfig, simulated: Simulated, steps: int, tokens: int) -> Forecast | None:
    """None without the model's architecture."""
    price = config.price
    model = config.model
    if price is None or not isinstance(model, ModelCost):
        return None
    is_timed = config.gpu or model.measured
    return Forecast(
        seconds=price.seconds(simulated.time, steps) if is_timed else None,
        tokens=tokens,
        memory=memory_of(config, simulated.peak_tokens, simulated.peak_waves),
        usable_gib=usable_gib(config),
    )


def forecast_of(manifest: Manifest) -> Forecast | None:
    counts = manifest.counts
    if manifest.simulated is None:
        return None
    return forecast(manifest.settings, manifest.simulated, counts.steps, counts.tokens)


def plan_figures(manifest: Manifest) -> dict[str, Any]:
    """What `plan` and `inspect` report of these."""
    expected = forecast_of(manifest)
    return {
        "crossover": manifest.settings.crossover,
        "gains": gains(manifest.simulated) if manifest.simulated else {},
        **(expected.figures() if expected else {}),
        **({"tokens_saved": manifest.bundles.tokens_saved} if manifest.bundles else {}),
    }


def at_full_packs(config: PlanConfig) -> Forecast:
    """Its memory. With a sample count, a pipeline gets as many micro-batches as it can hold."""
    waves = config.waves or 2 * config.pp * config.vpp * config.wave_multiple
    memory = memory_of(config, config.seq_len // config.cp, waves)
    return Forecast(seconds=None, tokens=0, memory=memory, usable_gib=usable_gib(config))


def lacking_gib(config: PlanConfig) -> float:
    return at_full_packs(config).lacking_gib if config.gpu else 0.0


def memory_of(config: PlanConfig, tokens: int, waves: int) -> Memory:
    """With this many tokens on a rank, in steps of this many micro-batches."""
    assert config.architecture is not None
    return peak_memory(config.architecture, replace(config.training, tokens=tokens), waves)


def usable_gib(config: PlanConfig) -> float | None:
    return USABLE * GPUS[config.gpu].memory_gib if config.gpu else None


def gains(simulated: Simulated) -> dict[str, float]:
    """How many times as fast as each other way the plan is. The strongest comes first."""
    by_time = sorted(simulated.baselines.items(), key=lambda entry: entry[1])
    return {name: time / simulated.time for name, time in by_time}
