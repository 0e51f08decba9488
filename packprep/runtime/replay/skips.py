"""The steps of a plan that a run leaves out, such as those behind a loss spike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from packprep.errors import ConfigError
from packprep.settings.scan_config import is_number

MOST_SPANS = 10_000

SkipSteps = Iterable[int | range]  # as a user gives them


@dataclass(frozen=True)
class Skips:
    spans: tuple[range, ...] = ()  # rising, with a step between any two

    @classmethod
    def of(cls, given: SkipSteps, steps: int) -> Self:
        """For a plan of so many steps."""
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        spans = []
        items: Iterable[Any] = given if is_list and not _is_span(given) else [given]
        for item in items:
            span = range(item, item + 1) if is_number(item, Integral) else item
            if not isinstance(span, range) or span.step != 1:
                raise ConfigError(
                    f"skip_steps must list steps or ranges of them, such as [7, range(20, 30)], "
                    f"and has {item!r:.60}."
                )
            if span and not 0 <= span.start < span.stop <= steps:
                raise ConfigError(
                    f"skip_steps has {item!r}, and the plan's steps run from 0 to {steps - 1}. "
                    "Count from this plan's own first step."
                )
            spans.append(span)
        skips = cls._joined(spans)
        if skips.count == steps:
            raise ConfigError("skip_steps leaves no step. Skip fewer.")
        return skips

    @classmethod
    def parse(cls, text: str) -> Self:
        """The inverse of `str`."""
        pairs = (word.split("-") for word in text.split(",") if word)
        return cls._joined(range(int(first), int(last) + 1) for first, last in pairs)

    @classmethod
    def _joined(cls, spans: Iterable[range]) -> Self:
        joined: list[range] = []
        for span in sorted(filter(None, spans), key=lambda span: span.start):
            if joined and span.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
            else:
                joined.append(span)
        if len(joined) > MOST_SPANS:
            raise ConfigError(f"A run can skip at most {MOST_SPANS:,} ranges. Join some.")
        return cls(tuple(joined))

    def __or__(self, other: Self) -> Self:
        return self._joined([*self.spans, *other.spans])

    def __str__(self) -> str:
        return ",".join(f"{span.start}-{span.stop - 1}" for span in self.spans)

    @property
    def count(self) -> int:
        return sum(map(len, self.spans))

    def kept_before(self, step: int) -> int:
        return step - sum(len(range(span.start, min(span.stop, step))) for span in self.spans)

    def kept(self, number: int) -> int:
        """The step that is run after so many others."""
        for span in self.spans:
            if span.start <= number:
                number += len(span)
        return number

    def kept_from(self, step: int, ahead: int = 0) -> int:
        """The first step from this one on that is run, or the one so many after that."""
        return self.kept(self.kept_before(step) + ahead)

    def runs_from(self, step: int, stop: int) -> Iterator[range]:
        """The unbroken runs of steps that are left."""
        for span in (*self.spans, range(stop, stop)):
            if step < span.start:
                yield range(step, span.start)
            step = max(step, span.stop)


def _is_span(given: object) -> bool:
    return isinstance(given, range) and given.step == 1
