"""Whether a plan hurts learning: a tiny Llama, trained through the reader, on held-out text.

Exits 1 if the default plan's mean loss is above every plain shuffle's, or if a packed sample-count
run strays from the unpacked one.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from text_task import definitions, tiny_llama

from packprep import PackedReader, PlanConfig, make_plan
from packprep.corpus.stdlib import write_bytes_corpus

SEQ_LEN, DP, SEEDS = 1024, 4, (0, 1, 2)
CORRELATION, GAP = 0.95, 0.03
# With --window 1, each step takes the next samples of the corpus as it is written.
AS_WRITTEN = {"micro_batches": 2, "no_shuffle": True, "window": 1}
PLANS: dict[str, dict[str, Any]] = {
    "default": {"micro_batches": 2},
    "plain shuffle": AS_WRITTEN,
    "sorted by length": AS_WRITTEN,
    "packed": {"global_batch_size": 16},
    "unpacked": {"global_batch_size": 16, "scheduler": "unpacked"},
}


def plan(samples: list[bytes], folder: Path, **settings: Any) -> list[PackedReader]:
    write_bytes_corpus(samples, folder.with_suffix(".arrow"))
    make_plan(folder.with_suffix(".arrow"), folder, PlanConfig(seq_len=SEQ_LEN, dp=DP, **settings))
    return [PackedReader(folder, dp_rank=rank) for rank in range(DP)]


def run(
    train: list[bytes], held_out: list[bytes], peak_rate: float, name: str, seed: int
) -> tuple[float, list[float]]:
    """One process runs every rank's packs. Returns the held-out loss, and each step's loss."""
    torch.set_num_threads(1)
    rng, model, curve = np.random.default_rng(seed), tiny_llama(seed), []
    train = [train[i] for i in rng.permutation(len(train))]
    if name == "sorted by length":
        train.sort(key=len)
    with tempfile.TemporaryDirectory() as folder:
        readers = plan(train, Path(folder, "train"), seed=seed, **PLANS[name])
        count = len(readers[0])
        optimizer = torch.optim.AdamW(model.parameters(), peak_rate)
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda k: min((k + 1) / 10, 1 - k / count)
        )
        # Sorted steps come in a random order, as length-grouping samplers give them.
        for index in rng.permutation(count) if name == "sorted by length" else range(count):
            curve.append(0.0)
            for step in (reader[index] for reader in readers):
                for batch in step:
                    loss = model(**batch.as_hf()).loss * step.loss_scale / DP
                    loss.backward()
                    curve[-1] += loss.item()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
        with torch.no_grad():
            steps = [step for reader in plan(held_out, Path(folder, "test")) for step in reader]
            total = sum(model(**batch.as_hf()).loss.item() for step in steps for batch in step)
    return total / sum(len(sample) - 1 for sample in held_out), curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1_500_000)
    parser.add_argument("--rate", type=float, default=2e-3, help="the peak learning rate")
    args = parser.parse_args()
    samples = definitions(args.tokens, SEQ_LEN)
    train, held_out = samples[len(samples) // 10 :], samples[: len(samples) // 10]
    names = list(PLANS)
    cases = [(name, seed) for name in names[:3] for seed in SEEDS] + [
        (name, 0) for name in names[3:]
    ]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        found = pool.map(partial(run, train, held_out, args.rate), *zip(*cases, strict=True))
        results = dict(zip(cases, found, strict=True))
    losses = {name: [results[name, seed][0] for seed in SEEDS] for name in names[:3]}
    for name, own in losses.items():
        shown = "  ".join(f"{loss:.4f}" for loss in own)
        print(f"{name:17} {len(results[name, 0][1])} steps  {shown}  mean {np.mean(own):.4f}")
    (_, packed), (_, unpacked) = results["packed", 0], results["unpacked", 0]
    correlation, gap = np.corrcoef(packed, unpacked)[0, 1], abs(packed[-1] / unpacked[-1] - 1)
    print(f"packed against unpacked: correlation {correlation:.6f}, last losses {gap:.4%} apart")
    worse = np.mean(losses["default"]) > max(losses["plain shuffle"])
    sys.exit(int(worse or correlation < CORRELATION or gap > GAP))


if __name__ == "__main__":
    main()
