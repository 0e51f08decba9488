"""Time and peak memory of `plan --after`, beside planning the same lengths afresh.

Each is a whole process. Exits 1 if continuing takes more than twice either.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from cases import case_parser, read_cases
from scale import flags, measure

from packprep.plan.manifest import read_manifest

MOST_RATIO = 2


def main() -> None:
    parser = case_parser(__doc__, 100_000_000)
    parser.add_argument("--folder", help="for two plans, which take about 60 bytes a sample")
    arguments = parser.parse_args()
    holds = True
    for name, lengths, config in read_cases(arguments):
        print(name)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as place:
            corpus, first, second = (Path(place, part) for part in ("lengths.npy", "one", "two"))
            plan = ["plan", str(corpus), "--lengths", "--force", *flags(config), "-o"]
            for count in 100_000, len(lengths):  # the first compiles the kernels
                np.save(corpus, lengths[:count].astype(np.int32))
                os.sync()
                seconds, gigabytes = measure(*plan, first)
            print(f"  afresh       {seconds:6.1f} s {gigabytes:4.2f} GB", flush=True)
            steps = read_manifest(first).counts.steps
            for stop in 1, steps // 2:
                took, peak = measure(*plan, second, "--after", first, f"--after-step={stop}")
                ratios = f"{took / seconds:.2f} times as long, {peak / gigabytes:.2f} the memory"
                print(f"  after {stop / steps:4.0%}   {took:6.1f} s {peak:4.2f} GB   {ratios}")
                holds &= took <= MOST_RATIO * seconds and peak <= MOST_RATIO * gigabytes
                shutil.rmtree(second)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
