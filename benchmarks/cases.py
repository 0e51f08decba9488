"""The lengths and layouts that a benchmark runs on, from its command line."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packprep import PlanConfig

SYNTHETIC = "lognormal"


def case_parser(description: str | None, samples: int, *default: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="HISTOGRAM:SEQ_LEN:DP:CP[:MICRO_BATCHES][:SETTING[=VALUE]...]",
        default=[f"{SYNTHETIC}:{layout}" for layout in default or ["32768:16:1:4"]],
        help=f"HISTOGRAM is a length,count table, or the word {SYNTHETIC}",
    )
    parser.add_argument("--samples", type=int, default=samples, help="lengths to draw for a case")
    return parser


def read_cases(arguments: argparse.Namespace) -> Iterator[tuple[str, np.ndarray, PlanConfig]]:
    for case in arguments.cases:
        histogram, *words = case.split(":")
        numbers = [int(word) for word in words if word.isdecimal()]
        settings: dict[str, Any] = dict(
            zip(("seq_len", "dp", "cp", "micro_batches"), numbers, strict=False)
        )
        for name, _, value in (word.partition("=") for word in words[len(numbers) :]):
            settings[name] = int(value) if value.isdecimal() else value or True
        config = PlanConfig(**settings)
        lengths = _draw(histogram, arguments.samples).clip(1, config.capacity)
        yield ":".join([Path(histogram).stem, *words]), lengths, config


def read_histogram(path: str) -> tuple[np.ndarray, np.ndarray]:
    lengths, counts = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    return lengths, counts


def _draw(histogram: str, samples: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    if histogram == SYNTHETIC:
        return rng.lognormal(np.log(800), 1.1, samples).astype(np.int64)
    lengths, counts = read_histogram(histogram)
    return rng.choice(lengths, samples, p=counts / counts.sum())
