"""The lengths and layouts that a benchmark runs on, from its command line."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from packprep import PlanConfig

SYNTHETIC = "lognormal"


def read_cases(
    description: str | None, samples: int
) -> Iterator[tuple[str, np.ndarray, PlanConfig]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="HISTOGRAM:SEQ_LEN:DP:CP:MICRO_BATCHES",
        default=[f"{SYNTHETIC}:32768:16:1:4"],
        help=f"HISTOGRAM is a length,count table, or the word {SYNTHETIC}",
    )
    parser.add_argument("--samples", type=int, default=samples, help="lengths to draw for a case")
    arguments = parser.parse_args()
    for case in arguments.cases:
        histogram, *numbers = case.rsplit(":", 4)
        seq_len, dp, cp, micro_batches = map(int, numbers)
        config = PlanConfig(seq_len=seq_len, dp=dp, cp=cp, micro_batches=micro_batches)
        lengths = _draw(histogram, arguments.samples).clip(1, config.capacity)
        yield ":".join([Path(histogram).stem, *numbers]), lengths, config


def _draw(histogram: str, samples: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    if histogram == SYNTHETIC:
        return rng.lognormal(np.log(800), 1.1, samples).astype(np.int64)
    lengths, counts = np.loadtxt(histogram, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    return rng.choice(lengths, samples, p=counts / counts.sum())
