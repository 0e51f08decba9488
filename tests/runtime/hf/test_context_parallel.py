"""Under `Trainer`, a pack that is cut for CP trains as its samples do alone."""

from functools import partial

import pytest
from support.hf_models import tiny
from support.hf_training import assert_both_trained_as_unpacked, plan, train_and_resume, trainer_of
from support.jobs import all_raise, as_under_torchrun, run_job

from packprep import ConfigError

large = partial(tiny, initializer_range=0.3)


@pytest.mark.parametrize(
    "kind, layout, settings",
    [
        ("llama", "zigzag", {"dp": 2, "cp": 2, "micro_batches": 2}),
        ("mistral", "contiguous", {"cp": 3, "seq_len": 48, "global_batch_size": 15}),
        (
            "llama4_text",
            "zigzag",
            {"dp": 2, "seq_len": 32, "dynamic_cp": True, "global_batch_size": 15},
        ),
    ],
)
def test_it_trains_as_unpacked(kind, layout, settings):
    plan(**settings)
    run_job(settings.get("dp", 1) * settings.get("cp", 1), train, kind, layout)
    assert_both_trained_as_unpacked(partial(large, kind))


def train(rank, kind, layout):
    as_under_torchrun(rank)
    options = {"cp_layout": layout}
    train_and_resume(lambda: trainer_of("Trainer", large(kind), reader_options=options))


def test_a_model_that_cannot_be_cut_is_refused():
    plan(cp=2)
    run_job(2, refuse_models)


def refuse_models(rank):
    as_under_torchrun(rank)
    with all_raise(ConfigError, "recurrent layers cannot be cut"):
        trainer_of("Trainer", tiny("lfm2")).train()
    with all_raise(ConfigError, "the model uses eager"):
        trainer_of("Trainer", tiny(attn_implementation="eager")).train()
    with all_raise(ConfigError, "would run its whole pack"):
        trainer_of("Trainer", reader_options={"cp_layout": "whole"})

    def add_previous_token(_, arguments, keywords):
        """A shift, as some models have. It stays within each sample, but not within a share."""
        is_first = keywords["position_ids"][..., None] == 0
        return (arguments[0] + arguments[0].roll(1, 1).masked_fill(is_first, 0),), keywords

    model = large()
    model.model.layers[0].register_forward_pre_hook(add_previous_token, with_kwargs=True)
    with all_raise(ConfigError, "mixes tokens outside its attention"):
        trainer_of("Trainer", model).train()
