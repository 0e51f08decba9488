"""`skip_steps=`."""

import pickle
import random

import pytest
import torch.distributed.checkpoint as dcp
from support.corpora import masked_rows, write_arrow
from support.jobs import all_raise, run_job
from torch.utils.data import DataLoader

from packprep import ConfigError, PackedReader, PlanConfig, PlanError, make_plan

STEPS = 12


@pytest.fixture(autouse=True)
def plans(in_tmp_path):
    corpus = write_arrow("data.arrow", masked_rows(STEPS * 4, 30))
    for name, dp in ("plan", 1), ("wide", 2):
        make_plan(corpus, name, PlanConfig(seq_len=64, global_batch_size=4, dp=dp))


def content(step):
    return step.index, [batch.tokens.tolist() for batch in step]


@pytest.mark.parametrize("seed", range(8))
def test_they_are_left_out_also_after_a_resume_from_any_step(seed):
    skipped = random.Random(seed).sample(range(STEPS), seed + 1)
    wanted = [content(step) for step in PackedReader("plan") if step.index not in skipped]
    reader = PackedReader("plan", skip_steps=iter(skipped))
    for done, step in enumerate(reader, 1):
        assert content(step) == wanted[done - 1]
        resumed = PackedReader("plan")
        resumed.load_state_dict(reader.state_dict())
        assert list(map(content, resumed)) == wanted[done:]
    assert list(map(content, pickle.loads(pickle.dumps(reader)))) == wanted


def test_in_a_loaders_workers():
    reader = PackedReader("plan", skip_steps=[0, range(3, 6), 11])
    loader = DataLoader(reader, batch_size=None, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        assert [content(step)[0] for step in loader] == [1, 2, 6, 7, 8, 9, 10]


def test_more_can_be_skipped_on_resuming_from_a_distributed_checkpoint():
    def resumed(name, **options):
        reader = PackedReader("plan", **options)
        dcp.load({"reader": reader}, checkpoint_id=name, no_dist=True)
        return reader

    reader = PackedReader("plan")
    next(iter(reader))
    dcp.save({"reader": reader}, checkpoint_id="first", no_dist=True)
    reader = resumed("first", skip_steps=range(2, 5))
    next(iter(reader))
    dcp.save({"reader": reader}, checkpoint_id="second", no_dist=True)
    assert [step.index for step in resumed("second", skip_steps=[7])] == [5, 6, 8, 9, 10, 11]
    with pytest.raises(PlanError, match="has trained on some of skip_steps"):
        resumed("second", skip_steps=[1])


@pytest.mark.parametrize("given", [[12], [-1], "3", [1.0], [(1, 2)], range(STEPS), [range(10**15)]])
def test_what_is_refused(given):
    with pytest.raises(ConfigError, match="skip_steps"):
        PackedReader("plan", skip_steps=given)


def test_ranks_skip_alike():
    run_job(2, skip_on_two_ranks)


def skip_on_two_ranks(rank):
    with all_raise(ConfigError, "disagree on the steps to skip"):
        PackedReader("wide", skip_steps=[rank])
    wanted = [content(step) for step in PackedReader("wide") if step.index not in (0, 4, 5)]
    assert list(map(content, PackedReader("wide", reroute=True, skip_steps=[0, 4, 5]))) == wanted
