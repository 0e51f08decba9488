"""`--ramp-up`: a run's first steps are smaller."""

import re
from collections.abc import Iterable, Iterator

from packprep.settings.scan_config import invalid

Ramp = tuple[tuple[int, int], ...]  # its phases: each a size of step, and a number of steps

MOST_PHASES = 4096
_PHASE = re.compile(r"\s*([1-9][0-9]{0,8})\s*:\s*([1-9][0-9]{0,8})\s*")


def parse_ramp(given: object) -> Ramp:
    """From text such as "1:100,2:50", or from pairs."""
    words = []
    if isinstance(given, str):
        words = given.split(",")
    elif isinstance(given, Iterable):
        words = [":".join(map(str, pair)) if isinstance(pair, Iterable) else "" for pair in given]
    matches = [_PHASE.fullmatch(word) for word in words]
    if not 0 < len(matches) <= MOST_PHASES or not all(matches):
        wanted = f"up to {MOST_PHASES:,} pairs SIZE:STEPS, such as 1:100,2:50"
        raise invalid("ramp_up", wanted, given)
    return tuple((int(match[1]), int(match[2])) for match in matches if match)


def ramp_text(ramp: Ramp) -> str:
    return ",".join(f"{size}:{steps}" for size, steps in ramp)


def ramp_steps(ramp: Ramp) -> int:
    return sum(steps for _, steps in ramp)


def phases_from(ramp: Ramp, first_step: int) -> Iterator[tuple[int, int]]:
    """What is left of the ramp at this step."""
    end = 0
    for size, steps in ramp:
        end += steps
        if end > first_step:
            yield size, min(steps, end - first_step)
