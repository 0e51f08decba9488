"""The settings of a plan, and the sizes that follow from them."""

import math
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args

from packprep.errors import ConfigError

Overlong = Literal["error", "drop", "truncate", "split"]

INT32_MAX = 2**31 - 1
MAX_SEQ_LEN = 2**26  # the planner keeps tables with one entry per length
MAX_PACKS_PER_STEP = 2**24

_RANGES = {
    "seq_len": (1, MAX_SEQ_LEN),
    "dp": (1, INT32_MAX),
    "cp": (1, INT32_MAX),
    "tp": (1, INT32_MAX),
    "pad_multiple": (1, INT32_MAX),
    "micro_batches": (1, INT32_MAX),
    "max_samples_per_pack": (1, INT32_MAX),
    "max_sample_len": (1, INT32_MAX),
    "seed": (0, 2**64 - 1),
    "append_eos": (0, INT32_MAX),
}
_OPTIONAL = {"max_samples_per_pack", "max_sample_len", "append_eos"}


@dataclass(frozen=True, kw_only=True)
class PlanConfig:
    """Every setting that changes a plan: the flags of `packprep plan`, as fields."""

    seq_len: int
    dp: int = 1
    cp: int = 1
    tp: int = 1
    sequence_parallel: bool = False
    pad_multiple: int = 1
    micro_batches: int = 4
    max_samples_per_pack: int | None = None
    max_sample_len: int | None = None
    overlong: Overlong = "error"
    crossover: float = 24576.0
    max_drift: float = 1.0
    seed: int = 0
    column: str | None = None
    append_eos: int | None = None
    lengths: bool = False
    index_only: bool = False

    def __post_init__(self) -> None:
        self._check_values()
        if conflicts := self._conflicts():
            raise ConfigError("\n".join(conflicts))

    @property
    def ranks(self) -> int:
        return self.dp * self.cp

    @property
    def packs_per_step(self) -> int:
        return self.dp * self.micro_batches

    @property
    def alignment(self) -> int:
        """The multiple that each piece is padded to."""
        return (2 * self.cp if self.cp > 1 else 1) * (self.tp if self.sequence_parallel else 1)

    @property
    def pack_alignment(self) -> int:
        """The multiple that each whole pack is padded to."""
        return math.lcm(self.alignment, self.pad_multiple * self.cp)

    @property
    def capacity(self) -> int:
        """The padded tokens that a pack can use."""
        return self.seq_len - self.seq_len % self.pack_alignment

    @property
    def longest_piece(self) -> int:
        return self.max_sample_len or self.capacity

    def to_json(self) -> dict[str, Any]:
        settings = asdict(self)
        if math.isinf(self.max_drift):
            settings["max_drift"] = "inf"  # JSON has no infinity
        return settings

    @classmethod
    def from_json(cls, settings: dict[str, Any]) -> Self:
        return cls(**{**settings, "max_drift": float(settings["max_drift"])})

    def _check_values(self) -> None:
        """Check each field, and store it as a plain value so that equal settings hash alike."""
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            if not _is(value, Integral) or not least <= value <= most:
                raise _invalid(name, f"a whole number from {least} to {most:,}", value)
            object.__setattr__(self, name, int(value))
        if not _is(self.crossover, Real) or not 1 <= self.crossover < math.inf:
            raise _invalid("crossover", "a finite length of at least 1", self.crossover)
        if not _is(self.max_drift, Real) or not self.max_drift > 0:
            raise _invalid("max_drift", "above 0, or inf for no limit", self.max_drift)
        for name in ("crossover", "max_drift"):
            object.__setattr__(self, name, float(getattr(self, name)))
        for name in ("sequence_parallel", "lengths", "index_only"):
            if not isinstance(getattr(self, name), bool):
                raise _invalid(name, "True or False", getattr(self, name))
        if self.overlong not in get_args(Overlong):
            raise _invalid("overlong", "error, drop, truncate or split", self.overlong)
        if self.column is not None and not (isinstance(self.column, str) and self.column):
            raise _invalid("column", "a column's name", self.column)

    def _conflicts(self) -> list[str]:
        found = []
        if self.capacity == 0:
            found.append(
                f"--seq-len {self.seq_len} holds no pack: --cp, --sequence-parallel and "
                f"--pad-multiple pad each pack to a multiple of {self.pack_alignment}. "
                "Raise --seq-len."
            )
        elif self.longest_piece > self.capacity:
            found.append(
                f"--max-sample-len {self.max_sample_len} is more than a pack holds "
                f"({self.capacity:,} tokens). Lower it, or raise --seq-len."
            )
        if self.sequence_parallel and self.tp == 1:
            found.append(
                "--sequence-parallel has no effect with --tp 1. Set --tp, or leave the flag out."
            )
        if self.packs_per_step > MAX_PACKS_PER_STEP:
            found.append(
                f"--dp times --micro-batches is {self.packs_per_step:,} packs a step, and the "
                f"limit is {MAX_PACKS_PER_STEP:,}. Lower one of them."
            )
        need_tokens = {
            "--column": self.column is not None,
            "--append-eos": self.append_eos is not None,
            "--index-only": self.index_only,
        }
        found += [
            f"{flag} needs tokens, and --lengths reads none. Leave one of the two out."
            for flag, given in need_tokens.items()
            if given and self.lengths
        ]
        return found


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _invalid(name: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"--{name.replace('_', '-')} must be {wanted}, not {value!r}.")
