"""A very long run packs only some of its parts again for the baselines."""

import numpy as np
import pytest

from packprep import PlanConfig, make_schedule
from packprep.report import tally
from packprep.settings.run import Run


def tallied(config, parts):
    counter = tally.Tally(Run.of(config))
    for part in parts:
        counter.add(part)
    return counter.result()


@pytest.mark.parametrize("no_shuffle, packed_again", [(False, 3), (True, 18)])
def test_some_shuffled_parts_stand_for_the_others(no_shuffle, packed_again, monkeypatch):
    config = PlanConfig(seq_len=2048, dp=4, no_shuffle=no_shuffle)
    lengths = np.random.default_rng(0).lognormal(5.5, 1, (18, 8000)).clip(1, 2048).astype(int)
    parts = [make_schedule(own, config) for own in lengths]
    exact = tallied(config, parts)

    calls = []
    gather = tally.gather
    monkeypatch.setattr(tally, "_ALL_PACKED_AGAIN", 1)
    monkeypatch.setattr(tally, "gather", lambda *given: calls.append(1) or gather(*given))
    estimated = tallied(config, parts)

    assert len(calls) == packed_again
    assert estimated.time == exact.time
    assert estimated.baselines == pytest.approx(exact.baselines, rel=0.01)
