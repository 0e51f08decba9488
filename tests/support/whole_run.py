"""A corpus of two sources, and the exact losses of its pieces."""

from collections import defaultdict

import pytest
import torch

from packprep import PlanConfig, make_plan
from support.corpora import write_arrow
from support.hf_models import tiny, unpacked_loss
from support.hf_training import LONGEST, ROWS, pieces_by_step

WEIGHTED = [row | {"weight": [1, 0.25, 3][number % 3]} for number, row in enumerate(ROWS)]
SOURCES = {"web.arrow": slice(0, 40), "code.arrow": slice(40, None)}


def plan_sources(rows=ROWS, name="plan", **settings):
    settings = {"seq_len": 64, "max_sample_len": LONGEST, "overlong": "split"} | settings
    corpus = [write_arrow(file, rows[span]) for file, span in SOURCES.items()]
    make_plan(corpus, name, PlanConfig(**settings))


def summed_losses(model, pieces):
    """The sum over these pieces' targets, and their number."""
    count = sum(sum(row["loss_mask"][start + 1 : stop + 1]) for row, start, stop in pieces)
    return unpacked_loss(model, pieces, torch.float64) * count if count else 0, count


def assert_exact_means(metrics, name, model, pieces, rows=ROWS, overall=True):
    groups = {
        f"{name}/{file}": [p for p in pieces if p[0] in rows[span]]
        for file, span in SOURCES.items()
    }
    for key, own in (groups | {name: pieces} if overall else groups).items():
        total, count = summed_losses(model, own)
        assert float(metrics[key]) == pytest.approx(total.item() / count, abs=1e-6), key


def held_pieces(rows=ROWS):
    return [piece for pieces in pieces_by_step("plan/holdout", rows) for piece in pieces]


def weighted_loss(model, pieces, loss_mean):
    """A split sample's mean is over its pieces in the step."""
    by_sample = defaultdict(list)
    for piece in pieces:
        by_sample[id(piece[0])].append(piece)
    sums = [(*summed_losses(model, own), own[0][0].get("weight", 1)) for own in by_sample.values()]
    sums = [row for row in sums if row[1]]
    if loss_mean == "sample":
        return sum(weight * total / count for total, count, weight in sums) / len(sums)
    return sum(weight * total for total, _, weight in sums) / sum(count for _, count, _ in sums)


def assert_stepped_as(weights, steps, loss_mean="token"):
    """With a learning rate of 1, a step's change is its gradient."""
    model = tiny()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for pieces in steps:
        weighted_loss(model, pieces, loss_mean).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)
    assert (model.lm_head.weight - tiny().lm_head.weight).abs().max() > 1e-3
