"""What a model's architecture, or a calibration, says about the cost of a length."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec

from packprep.costs.architecture import Architecture
from packprep.costs.encoder import EncoderCost

Windows = tuple[tuple[int, float], ...]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]

NO_ATTENTION = 1e12  # the crossover of a model that has none


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What the time of a pack depends on. One unit is one token's work outside attention.

    The defaults are about those of Llama-3-8B on H100s, between plain and fused kernels.
    """

    crossover: float = 45000.0  # the length at which attention costs as much as all else
    launch_cost: float = 512.0  # of each micro-batch
    cp_exchange: float = 0.03  # of passing a token to the next CP rank
    output_share: float = 0.0  # of a token's work, that the last pipeline stage does alone
    windows: Windows = ()


@dataclass(frozen=True, kw_only=True)
class ModelLimits:
    """What a model can take, as far as its config says."""

    vocab_size: int | None = None
    context: int | None = None
    home: str | None = None  # the folder or hub name that may hold its tokenizer


@dataclass(frozen=True, kw_only=True)
class Measured:
    """The whole model on one device, with every weight trained and nothing recomputed."""

    device: str
    seconds_per_token: Seconds  # outside attention, forward and backward
    optimizer_seconds: Seconds
    jitter: Annotated[float, msgspec.Meta(ge=0, le=10)] = 0.0  # a pack's time varies by this share


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    """It enters the plan's id, but for its `limits`, and its `encoder` where there is no image.

    With an `architecture`, a run's costs also depend on its GPU and layout: see `seconds.py`.
    """

    name: str  # the `model_type`, or "calibrated"
    crossover: float  # as if no layer had a window. Unless calibrated, it is a ratio of FLOPs
    windows: Windows = ()  # each sliding window's length, and its layers' share of attention
    launch_cost: float | None = None  # only a calibration knows these two
    cp_exchange: float | None = None
    architecture: Architecture | None = field(default=None, repr=False)
    measured: Measured | None = None
    limits: ModelLimits = field(default=ModelLimits(), compare=False, repr=False)
    encoder: EncoderCost | None = field(default=None, compare=False, repr=False)

    @classmethod
    def counted(cls, name: str, architecture: Architecture) -> Self:
        # A stored architecture comes back with floats, and must give the same plan id.
        architecture = msgspec.convert(msgspec.to_builtins(architecture), Architecture)
        work = architecture.square_work
        crossover = max(architecture.token_work / work, 1.0) if work else NO_ATTENTION
        windows = architecture.windows
        return cls(name=name, crossover=crossover, windows=windows, architecture=architecture)

    @property
    def costs(self) -> Costs:
        """With the defaults for those that it does not know."""
        return Costs(
            crossover=self.crossover,
            launch_cost=Costs.launch_cost if self.launch_cost is None else self.launch_cost,
            cp_exchange=Costs.cp_exchange if self.cp_exchange is None else self.cp_exchange,
            windows=self.windows,
        )

    def plain_json(self) -> dict[str, Any]:
        """The keys of cost file 1, which every release reads."""
        return {
            "name": self.name,
            "crossover": self.crossover,
            "windows": [list(window) for window in self.windows],
            "launch_cost": self.launch_cost,
            "cp_exchange": self.cp_exchange,
        }

    def to_json(self) -> dict[str, Any]:
        if self.architecture is None:
            return self.plain_json()
        architecture = {"architecture": msgspec.json.decode(msgspec.json.encode(self.architecture))}
        if self.measured is None:
            return {"name": self.name} | architecture
        return self.plain_json() | {"measured": msgspec.to_builtins(self.measured)} | architecture

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        if not isinstance(fields, dict):
            raise TypeError("its model is of the wrong kind")
        architecture = msgspec.convert(fields.get("architecture"), Architecture | None)
        measured = msgspec.convert(fields.get("measured"), Measured | None)
        if architecture is not None and measured is None:
            return cls.counted(fields["name"], architecture)
        windows = tuple((int(length), float(share)) for length, share in fields["windows"])
        parsed: dict[str, Any] = {
            "windows": windows,
            "architecture": architecture,
            "measured": measured,
        }
        return cls(**fields | parsed)
