"""Time and peak memory of `plan --lengths`, `inspect` and `verify`, each as a whole process.

They run on --samples lengths, and on ten copies of them. With --billion, only `plan` runs, on a
billion. Exits 1 if a target is missed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
from cases import case_parser, read_cases

from packprep import PlanConfig
from packprep.settings.flags import flag

MOST_GB = {"plan": 4, "inspect": 1, "verify": 1}
BILLION_SECONDS = 600
BILLION_GB = 8
MOST_RATIO = 12  # the time of planning ten times as many

# Linux counts a parent's memory in a new child's peak, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(*arguments: str | Path) -> tuple[float, float]:
    """Seconds, and gigabytes of resident memory."""
    command = [sys.executable, "-c", MEASURE, str(Path(sys.executable).with_name("packprep"))]
    start = time.perf_counter()
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, int(done.stdout) * unit / 1e9


def flags(config: PlanConfig) -> list[str]:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return [
        flag(name) if value is True else f"{flag(name)}={value}"
        for name, value in values.items()
        if value != getattr(PlanConfig, name, None)
    ]


def run(lengths: np.ndarray, config: PlanConfig, folder: Path) -> dict[str, tuple[float, float]]:
    corpus, plan = folder / "lengths.npy", folder / "plan"
    np.save(corpus, lengths)
    os.sync()
    found = {"plan": measure("plan", corpus, "--lengths", "-o", plan, *flags(config))}
    found |= {command: measure(command, plan) for command in ("inspect", "verify")}
    shutil.rmtree(plan)
    return found


def plan_a_billion(lengths: np.ndarray, config: PlanConfig, folder: Path) -> bool:
    corpus = folder / "lengths.npy"
    np.save(corpus, np.resize(lengths, 10**9))
    os.sync()
    seconds, gigabytes = measure("plan", corpus, "--lengths", "-o", folder / "plan", *flags(config))
    print(f"  {10**9:>13,}   plan {seconds:6.1f} s {gigabytes:4.2f} GB")
    return seconds < BILLION_SECONDS and gigabytes <= BILLION_GB


def main() -> None:
    parser = case_parser(__doc__, 20_000_000)
    parser.add_argument("--folder", help="for the plan, which takes about 30 bytes a sample")
    parser.add_argument("--billion", action="store_true")
    arguments, holds = parser.parse_args(), True
    for name, lengths, config in read_cases(arguments):
        print(name)
        lengths, seconds = lengths.astype(np.int32), []
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            run(lengths[:100_000], config, Path(folder))  # compiles the kernels
            if arguments.billion:
                holds &= plan_a_billion(lengths, config, Path(folder))
                continue
            for copies in 1, 10:
                found = run(np.tile(lengths, copies), config, Path(folder))
                cells = (f"{key} {took:6.1f} s {gb:4.2f} GB" for key, (took, gb) in found.items())
                print(f"  {copies * len(lengths):>13,}   " + "   ".join(cells), flush=True)
                holds &= all(found[command][1] < most for command, most in MOST_GB.items())
                seconds.append(found["plan"][0])
        print(f"  Ten times the lengths take {seconds[1] / seconds[0]:.1f} times as long to plan.")
        holds &= seconds[1] <= MOST_RATIO * seconds[0]
    sys.exit(not holds)


if __name__ == "__main__":
    main()
