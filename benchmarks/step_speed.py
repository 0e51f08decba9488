"""Time one sample-count step beside verl's partition, or Megatron's scheduler for dynamic CP.

Exits 1 if any case is less than 10 times as fast.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

from cases import case_parser, read_cases
from peers import add_peers_argument, load_peers, megatron, verl

from packprep import make_schedule

TARGET = 10
REPEATS = 3
LAYOUTS = "32768:32:1:global_batch_size=1024", "32768:4:8:global_batch_size=1024:dynamic_cp"


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = case_parser(__doc__, 20 * 1024, *LAYOUTS)
    add_peers_argument(parser)
    arguments = parser.parse_args()
    load_peers(arguments.peers)
    ratios = []
    for name, lengths, config in read_cases(arguments):
        peer = megatron if config.dynamic_cp else verl
        size = config.global_batch_size or len(lengths)
        steps = [lengths[first : first + size] for first in range(0, len(lengths), size)]
        own = other = 0.0
        for step in steps:
            own += seconds(partial(make_schedule, step, config, workers=1)) / len(steps)
            other += seconds(partial(peer(config), step.tolist())) / len(steps)
        ratios.append(other / own)
        print(
            f"{name}\n  packprep {own * 1e3:5.1f} ms   {peer.__name__} {other * 1e3:5.1f} ms   "
            f"ratio {other / own:.1f}"
        )
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
