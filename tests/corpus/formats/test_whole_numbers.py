import json
import random

import pytest

from packprep.corpus.formats.whole_numbers import parse_lists

ATOMS = ["0", "7", "10", "007", "-", "-100", ",", ",", ", ", " ", ".5", "e3", "true", "9" * 20]


def test_it_agrees_with_json_or_leaves_the_lists_to_it():
    rng = random.Random(0)
    taken = 0
    for _ in range(20_000):
        inners = [
            "".join(rng.choices(ATOMS, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 2))
        ]
        lists = [f"[{inner}]" for inner in inners]
        found = parse_lists(lists)
        if found is not None:
            assert found.to_pylist() == list(map(json.loads, lists))
            taken += 1
    assert taken > 500


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_it_takes_what_writers_write(separators):
    rows = [[0], [5, -100, 128_000], [10, 0, 2**31 - 1]]
    lists = [json.dumps(row, separators=separators) for row in rows]
    assert parse_lists(lists).to_pylist() == rows
