"""Random chains of plans, against a count of how often each token has been trained."""

import random
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from support.corpora import read_table, write_jsonl

from packprep import ConfigError, PlanConfig, inspect_plan, make_plan, verify_plan


def make_sources(rng):
    """By name, their samples. Some samples have copies, in their own source or another."""
    sources = {}
    every = []
    for name in "abcd":
        sources[name] = []
        for _ in range(rng.choice([12, 40, 90])):
            length = rng.choice([rng.randint(2, 20)] * 4 + [rng.randint(20, 150)])
            fresh = tuple(rng.choices(range(1000), k=length))
            sources[name].append(rng.choice(every) if every and rng.random() < 0.08 else fresh)
            every.append(sources[name][-1])
    return sources


def random_settings(rng, sources):
    settings = {"seq_len": rng.choice([32, 48, 128]), "dp": rng.randint(1, 3), "overlong": "split"}
    settings |= {"cp": rng.choice([1, 1, 2]), "seed": rng.randrange(3)}
    settings |= rng.choice([{"micro_batches": 2}, {"global_batch_size": 9}])
    settings |= rng.choice([{}, {}, {}, {"no_shuffle": True}, {"holdout": 6}, {"holdout": 0.1}])
    if rng.random() < 0.3:
        settings["ramp_up"] = "2:3,5:2" if "global_batch_size" in settings else "1:6"
    if rng.random() < 0.1 and settings["dp"] > 1:
        settings["dynamic_cp"] = True
    length = rng.choice([{}, {}, {"epochs": 2}, {"total_tokens": rng.randint(500, 9000)}])
    length = {"total_steps": rng.randint(8, 30)} if rng.random() < 0.2 else length
    if "epochs" not in length and rng.random() < 0.4:
        settings["weights"] = [rng.randint(1, 3) for _ in sources]
    return settings | length


def pieces_by_step(folder, samples):
    rows = read_table(folder).to_pylist()
    for _, packs in groupby(rows, lambda row: row["step"]):
        pieces = []
        for pack in packs:
            lengths = np.diff(pack["cu_seqlens"]).tolist()
            for number, start, size in zip(
                pack["sample_ids"], pack["sample_offsets"], lengths, strict=True
            ):
                pieces.append((samples[number], start, start + size))
        yield pieces


class Ledger:
    """A sample is its source's name and its row."""

    def __init__(self, sources):
        self.sources = sources
        self.covered = {
            (name, row): np.zeros(len(tokens), int)
            for name, samples in sources.items()
            for row, tokens in enumerate(samples)
        }
        self.held = set()  # of tokens

    def tokens(self, sample):
        return self.sources[sample[0]][sample[1]]

    def uses(self, name):
        own = (sample for sample in self.covered if sample[0] == name)
        return {s: self.covered[s].max() for s in own if self.tokens(s) not in self.held}

    def train(self, pieces, is_strict):
        before = {sample: self.covered[sample].max() for sample, _, _ in pieces}
        for sample, start, stop in pieces:
            self.covered[sample][start:stop] += 1
        least = {name: min(self.uses(name).values()) for name, _ in before}
        for sample, uses in before.items():
            has_begun = self.covered[sample].max() > uses
            if is_strict and has_begun:
                assert self.covered[sample].max() <= least[sample[0]] + 1, "repeated early"


def coverage(steps):
    covered = defaultdict(list)
    for sample, start, stop in (piece for pieces in steps for piece in pieces):
        covered[sample] += range(start, stop)
    return {sample: sorted(places) for sample, places in covered.items()}


@pytest.mark.parametrize("seed", range(30))
def test_no_sample_is_repeated_early_or_lost_or_both_trained_and_held_out(seed):
    rng = random.Random(seed)
    sources = make_sources(rng)
    ledger = Ledger(sources)
    names = []
    after = {}
    left = []
    has_waiting = False
    for stage in range(4):
        earlier_names = names
        if not names or rng.random() < 0.6:
            names = rng.sample(sorted(sources), rng.randint(1, 4))
        # Each stage has the files under new names.
        files = [f"{name}{stage}.jsonl" for name in names]
        for name, file in zip(names, files, strict=True):
            write_jsonl(file, [{"input_ids": list(tokens)} for tokens in sources[name]])
        settings = random_settings(rng, names)
        folder = f"plan{stage}"
        has_length = bool(settings.keys() & {"epochs", "total_tokens", "total_steps"})
        is_same = set(names) == set(earlier_names)
        try:
            make_plan(files, folder, PlanConfig(**settings, **after))
        except ConfigError as error:
            is_spent = "Nothing is left" in str(error) and is_same and not has_length and not left
            assert is_spent or "--holdout" in str(error)
            names = earlier_names
            continue
        verify_plan(folder)
        assert str(inspect_plan(folder))

        samples = [(name, row) for name in names for row in range(len(sources[name]))]
        held_before = set(ledger.held)
        if Path(folder, "holdout").exists():
            held = coverage(pieces_by_step(f"{folder}/holdout", samples))
            assert all(places == list(range(len(ledger.tokens(s)))) for s, places in held.items())
            ledger.held |= set(map(ledger.tokens, held))
            assert {s for s in samples if ledger.tokens(s) in ledger.held} == set(held)
        steps = list(pieces_by_step(folder, samples))
        assert ledger.held.isdisjoint(map(ledger.tokens, coverage(steps)))
        assert not any(
            c.any() for s, c in ledger.covered.items() if ledger.tokens(s) in ledger.held
        )
        is_rest = is_same and not has_length and "weights" not in settings
        if is_rest:
            assert ledger.held > held_before or has_waiting or coverage(steps) == coverage(left)

        # A first plan's short passes overlap, if it chooses which samples share a step.
        is_strict = bool(after) or "global_batch_size" in settings
        stop = rng.choice([len(steps), rng.randint(0, len(steps))])
        for pieces in steps[:stop]:
            ledger.train(pieces, is_strict)
        has_total = bool(settings.keys() & {"total_tokens", "total_steps", "weights"})
        has_waiting = bool(after) and (
            has_total or is_rest
        )  # remnants that a short plan never drew
        if stop == len(steps) and not has_total and not is_rest:
            for name in names:
                assert len(set(ledger.uses(name).values())) == 1
                assert all(np.ptp(ledger.covered[s]) == 0 for s in ledger.uses(name)), "lost"
        left = steps[stop:]
        after = {"after": folder, "after_step": stop}

    # One more plan finishes whatever the chain has begun.
    files = [
        write_jsonl(f"{n}.jsonl", [{"input_ids": list(t)} for t in sources[n]]) for n in "abcd"
    ]
    make_plan(files, "last", PlanConfig(seq_len=64, overlong="split", epochs=2, **after))
    for pieces in pieces_by_step("last", list(ledger.covered)):
        ledger.train(pieces, is_strict=True)
    for name in sources:
        counts = {int(n) for sample in ledger.uses(name) for n in ledger.covered[sample]}
        assert len(counts) == 1, "lost"
