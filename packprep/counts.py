"""Large counts as people write them."""

import re
from fractions import Fraction

_COUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\+?\d{1,2})?) ?([kmbgt]?)", re.ASCII | re.I)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def parse_count(text: str) -> int | None:
    """`5000`, `5_000`, `500M`, `1.5T` or `1e9`, in powers of ten. None if it is not whole."""
    if not (match := _COUNT.fullmatch(text.strip().replace("_", ""))):
        return None
    count = Fraction(match[1]) * 10 ** _POWERS[match[2].lower()]
    return int(count) if count.denominator == 1 else None
