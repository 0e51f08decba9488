"""Compare dp_balanced with Megatron-Core's scheduler on random steps. Exits 1 if one differs."""

import argparse
import random
import sys
from itertools import pairwise

from peers import add_peers_argument, load_peers, megatron

from packprep import PlanConfig, make_schedule

STEPS = 1000


def random_step(rng: random.Random) -> tuple[list[int], PlanConfig]:
    count = rng.choice([3, 16, 64, 256, 1024])
    config = PlanConfig(
        seq_len=rng.choice([1536, 6144, 49152]),
        dp=rng.choice([1, 2, 3, 8, 32]),
        cp=rng.choice([1, 1, 2, 3, 8]),
        micro_batch_group=rng.choice([None, None, 2, 4]),
        max_samples_per_pack=rng.choice([None, None, 5]),
        global_batch_size=count,
        scheduler="dp_balanced",
        no_shuffle=True,
    )
    median = config.seq_len / rng.choice([3, 10, 50])
    drawn = (int(median * rng.lognormvariate(0, 1)) for _ in range(count))
    return [min(max(length, 1), config.seq_len) for length in drawn], config


def assignment(lengths: list[int], config: PlanConfig) -> list[list[list[int]]]:
    """In Megatron's form: each wave's samples on each rank."""
    schedule = make_schedule(lengths, config)
    packs = [schedule.sample_ids[a:b].tolist() for a, b in pairwise(schedule.bounds)]
    by_rank = [pack for pack in packs for _ in range(config.cp)]
    return [by_rank[i : i + config.ranks] for i in range(0, len(by_rank), config.ranks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peers_argument(parser)
    load_peers(parser.parse_args().peers)
    rng, same, different, failed = random.Random(0), 0, 0, 0
    while same + different < STEPS:
        lengths, config = random_step(rng)
        ours = assignment(lengths, config)
        try:
            matches = megatron(config)(lengths) == ours
        except AssertionError:  # "Not enough samples to move"
            failed += 1
            different += not any([] in wave for wave in ours)
        else:
            same, different = same + matches, different + (not matches)
    print(f"{same:,} steps are the same, {different:,} differ, and Megatron fails on {failed:,}.")
    sys.exit(different > 0)


if __name__ == "__main__":
    main()
