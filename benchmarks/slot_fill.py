"""The fill of a whole histogram with a limit on the samples in a pack. Exits 1 below a target."""

import argparse
import sys

import numpy as np
from cases import read_histogram

from packprep import PlanConfig, make_schedule

# Graphcore's published figures for BERT's Wikipedia at 512: LPFHP with 12, and NNLSHP with 3.
TARGETS = {12: 0.9981, 3: 0.9975}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histogram", help="a length,count table")
    parser.add_argument("--seq-len", type=int, default=512)
    arguments = parser.parse_args()
    lengths, short = np.repeat(*read_histogram(arguments.histogram)), False
    for slots, target in TARGETS.items():
        config = PlanConfig(seq_len=arguments.seq_len, dp=8, max_samples_per_pack=slots)
        fill = lengths.sum() / (make_schedule(lengths, config).packs * config.seq_len)
        print(f"at most {slots:2} samples a pack: fill {fill:.2%}, target {target:.2%}")
        short |= fill < target
    sys.exit(int(short))


if __name__ == "__main__":
    main()
