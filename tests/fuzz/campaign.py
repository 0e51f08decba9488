"""What the fuzzers share: damage to a JSON value, and a run of atheris with limits."""

import copy
import json
import sys
import tempfile
from pathlib import Path

ODD = [None, True, False, -1, 0, 1, 2, 3, 2**31 - 1, 2**31, 2**63, 10**400, 0.5, 2.0, 1e308]
ODD += [float("nan"), float("inf"), "", "1", "inf", "../x", "/etc", "\0", "\x1b[2J", "\ud800"]
ODD += [[], [0], [[]], [[1e999, 1]], {}, {"windows": []}, "0" * 16, "x" * 5000]


def places(value):
    """Each container and key in it."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damage(value, choices):
    """A copy with one change for every three bytes of `choices`."""
    value = copy.deepcopy(value)
    for high, low, how in zip(choices[0:24:3], choices[1::3], choices[2::3], strict=False):
        if not (found := list(places(value))):
            break
        holder, key = found[(high * 256 + low) % len(found)]
        if how < 16:
            del holder[key]
        elif how < 48:
            other, name = found[(how * 251 + low) % len(found)]
            holder[key] = copy.deepcopy(other[name])
        elif how < 96 and type(holder[key]) is int:
            holder[key] += how % 5 - 2
        else:
            holder[key] = copy.deepcopy(ODD[how % len(ODD)])
    return value


def fuzz(check_value, seeds):
    """An input is JSON, or else choices of damage to a seed. Arguments go to libFuzzer."""
    import atheris

    def check(data):
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            value = damage(seeds[len(data) % len(seeds)], data)
        check_value(value, data)

    with tempfile.TemporaryDirectory() as folder:
        for number, seed in enumerate(seeds):
            Path(folder, str(number)).write_text(json.dumps(seed))
        limits = ["-max_total_time=600", "-timeout=10", "-rss_limit_mb=2048"]
        atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], folder], check)
        atheris.Fuzz()
