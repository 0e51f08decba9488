"""Time the whole `packprep plan` process beside TRL's pack_dataset, and beside copying the corpus.

Exits 1 if it is under 3 times as fast as TRL, or under 0.85 times as fast as the copy.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from trl import pack_dataset

from packprep.ragged import bounds_of

OVER_TRL, OVER_COPY = 3.0, 0.85
SEQ_LEN, VOCABULARY = 8192, 128_256  # over 65,536, so that the plan too has 4 bytes a token
BATCH = 1000  # rows, as datasets writes them


def write_corpus(folder: Path, tokens: int) -> None:
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(6, 1.1, tokens // 100), 1, SEQ_LEN).astype(np.int64)
    lengths = lengths[: np.searchsorted(np.cumsum(lengths), tokens) + 1]
    stream, schema = folder.with_suffix(".arrow"), pa.schema({"input_ids": pa.list_(pa.int32())})
    with pa.ipc.new_stream(str(stream), schema) as writer:
        for start in range(0, len(lengths), BATCH):
            bounds = bounds_of(lengths[start : start + BATCH])
            ids = rng.integers(VOCABULARY, size=bounds[-1], dtype=np.int32)
            writer.write_batch(pa.record_batch([pa.ListArray.from_arrays(bounds, ids)], schema))
    datasets.Dataset.from_file(str(stream)).save_to_disk(folder)
    stream.unlink()


def plan(corpus: Path, output: Path) -> None:
    command = [str(Path(sys.executable).with_name("packprep")), "plan", str(corpus)]
    command += ["-o", str(output), "--seq-len", str(SEQ_LEN), "--dp", "8"]
    subprocess.run(command, check=True, capture_output=True)


def copy(corpus: Path, output: Path) -> None:
    for path in shutil.copytree(corpus, output).iterdir():
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def trl(corpus: Path, output: Path) -> None:
    """Its imports are not timed, and its output is not synced."""
    output.mkdir()
    cache = {"cache_file_name": str(output / "packed.arrow")}
    pack_dataset(datasets.load_from_disk(corpus), SEQ_LEN, map_kwargs=cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**9)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    times: dict[str, list[float]] = {"plan": [], "copy": [], "trl": []}
    with tempfile.TemporaryDirectory() as folder:
        corpus, output = Path(folder, "corpus"), Path(folder, "output")
        write_corpus(corpus, args.tokens)
        plan(corpus, output)  # compiles the kernels
        for work in [plan, copy, trl] * args.repeats:
            shutil.rmtree(output)
            os.sync()
            start = time.perf_counter()
            work(corpus, output)
            times[work.__name__].append(time.perf_counter() - start)
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, seconds in medians.items():
        spread = f"{min(times[name]):.1f} to {max(times[name]):.1f}"
        print(f"{name:5} {seconds:5.1f} s ({spread})  {args.tokens / seconds / 1e6:.0f}M tokens/s")
    over_trl, over_copy = medians["trl"] / medians["plan"], medians["copy"] / medians["plan"]
    print(
        f"plan: {over_trl:.2f} times as fast as TRL, and {over_copy:.2f} times as fast as the copy"
    )
    sys.exit(over_trl < OVER_TRL or over_copy < OVER_COPY)


if __name__ == "__main__":
    main()
