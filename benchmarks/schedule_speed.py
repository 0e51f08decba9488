"""Time make_schedule beside LightBinPack's ogbfd. Exits 1 if any case is under 3 times as fast."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from cases import case_parser, read_cases
from lightbinpack import ogbfd

from packprep import make_schedule

TARGET = 3.0  # ogbfd's time over ours
REPEATS = 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # freeing the peer's lists is not counted
    return elapsed


def main() -> None:
    ratios = []
    for name, lengths, config in read_cases(case_parser(__doc__, 10_000_000).parse_args()):
        ours = partial(make_schedule, lengths, config)
        # The peer gets its lengths already padded and as a list, outside the timing.
        padded = (lengths + -lengths % config.alignment).tolist()
        peer = partial(ogbfd, padded, config.seq_len, config.dp)
        ours()  # loads the compiled kernels
        pairs = [(seconds(ours), seconds(peer)) for _ in range(REPEATS)]
        own, other = map(statistics.median, zip(*pairs, strict=True))
        ratios.append(other / own)
        print(f"{name:42} packprep {own:5.2f} s   ogbfd {other:5.2f} s   ratio {other / own:.2f}")
    sys.exit(min(ratios) < TARGET)


if __name__ == "__main__":
    main()
