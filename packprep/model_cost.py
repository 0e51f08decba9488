"""What a model's architecture, or a calibration, says about the cost of a length."""

from dataclasses import asdict, dataclass
from typing import Any, Self

Windows = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    """It enters the plan's id, so it holds no path."""

    name: str  # the `model_type`, or "calibrated"
    crossover: float  # as if no layer had a window
    windows: Windows = ()  # each sliding window's length, and its layers' share of attention
    launch_cost: float | None = None  # only a calibration knows these two
    cp_exchange: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "windows": [list(window) for window in self.windows]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        windows = tuple((int(length), float(share)) for length, share in fields["windows"])
        return cls(**{**fields, "windows": windows})
