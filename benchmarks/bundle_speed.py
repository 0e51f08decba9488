"""Time the planning of pairs, without sharing, beside that of flat samples of the same sizes.

The flat samples are one for each answer, or one for each pair, which has half the pieces. Exits 1
if the pairs take over 1.5 times as long as either.
"""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

from packprep import PlanConfig, make_plan, make_schedule
from packprep.ragged import bounds_of

TARGET = 1.5
REPEATS = 3
CONFIGS = {
    "token budget": PlanConfig(seq_len=8192, dp=8, micro_batches=4),
    "sample count": PlanConfig(seq_len=8192, dp=8, global_batch_size=512),
}


def pair_lengths(count: int) -> np.ndarray:
    drawn = np.random.default_rng(0).lognormal(5, 0.8, (count, 2))
    return np.clip(drawn, 2, 4096).astype(np.int64)


def token_lists(lengths: np.ndarray) -> pa.Array:
    tokens = np.random.default_rng(0).integers(50_000, size=lengths.sum(), dtype=np.int32)
    return pa.LargeListArray.from_arrays(bounds_of(lengths), tokens)


def write(table: pa.Table, path: Path) -> None:
    if path.suffix == ".arrow":
        pyarrow.feather.write_feather(table, path, compression="uncompressed")
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=10_000)
    else:
        table.to_pandas().to_json(path, orient="records", lines=True)


def ratio(name: str, *works: Callable[[], object]) -> float:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    rounds = [list(map(seconds, works)) for _ in range(1 + REPEATS)][1:]
    own, by_answer, by_pair = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:42} {own:5.2f} s: {own / by_answer:.2f} by answer, {own / by_pair:.2f} by pair")
    return own / min(by_answer, by_pair)


def main() -> None:
    logging.disable(logging.WARNING)
    ratios = []
    lengths = pair_lengths(2_000_000)
    sums = lengths.sum(axis=1)
    for name, config in CONFIGS.items():
        schedule = partial(make_schedule, config=config)
        given = lengths, lengths.ravel(), sums
        works: list[Callable[[], object]] = [partial(schedule, one) for one in given]
        ratios.append(ratio(f"make_schedule, 2 million, {name}", *works))
    config = CONFIGS["sample count"]
    for suffix, count in (".arrow", 400_000), (".parquet", 200_000), (".jsonl", 50_000):
        own = lengths[:count]
        sides = {"chosen_input_ids": own[:, 0], "rejected_input_ids": own[:, 1]}
        with tempfile.TemporaryDirectory() as folder:
            works = []
            flat = {"answers": {"input_ids": own.ravel()}, "sums": {"input_ids": sums[:count]}}
            for name, columns in ({"pairs": sides} | flat).items():
                path = Path(folder, name + suffix)
                write(pa.table({key: token_lists(n) for key, n in columns.items()}), path)
                works.append(partial(make_plan, path, Path(folder, name), config, force=True))
            ratios.append(ratio(f"make_plan, {count:,} rows of {suffix}", *works))
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
