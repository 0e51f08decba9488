"""How much longer `packprep plan` takes with an empty Numba cache, as in a new container.

With --workers 1 it compiles alone, when it needs each kernel. By default other processes compile
while it scans. Exits 1 if, for text, that leaves over a third of the wait.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from texts import documents, write_rows

STEPS = {"token budget": [], "sample count": ["--global-batch-size", "512"]}


def waited(folder: Path, arguments: list[str]) -> float:
    command = [str(Path(sys.executable).with_name("packprep")), "plan", *arguments]
    command += ["-o", "plan", "--seq-len", "8192", "--dp", "8"]
    environment = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=environment, cwd=folder)
        seconds.append(time.perf_counter() - start)
        shutil.rmtree(folder / "plan")
    return seconds[0] - seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = parser.parse_args().tokenizer
    holds = True
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        lengths = np.random.default_rng(0).lognormal(6, 1, 20_000).clip(1, 8192)
        np.save(folder / "lengths.npy", lengths.astype(np.int32))
        write_rows(folder / "rows.jsonl", ({"text": text} for text in documents(100, 4000)))
        for name, flags in STEPS.items():
            alone = waited(folder, ["lengths.npy", "--lengths", "--workers", "1", *flags])
            bare = waited(folder, ["lengths.npy", "--lengths", *flags])
            text = waited(folder, ["rows.jsonl", "--tokenizer", tokenizer, *flags])
            print(f"{name}: alone {alone:.1f} s, no scan {bare:.1f} s, 100 MB of text {text:.1f} s")
            holds &= 3 * text <= alone
    sys.exit(not holds)


if __name__ == "__main__":
    main()
