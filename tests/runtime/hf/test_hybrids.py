"""Models with layers that mix tokens outside attention, or that count a token's place."""

from functools import partial
from pathlib import Path

import pytest
import torch
from support.hf_models import tiny
from support.hf_training import assert_both_trained_as_unpacked, plan, train_and_resume, trainer_of
from support.jobs import as_under_torchrun, run_job

from packprep import ConfigError, PackedReader, PlanError
from packprep.runtime import samples_stay_apart, use_packed_attention
from packprep.runtime.checks.leaks import pack_of
from packprep.runtime.hf.layers import runs_samples_alone

KINDS = "lfm2", "qwen3_next", "qwen3_5_text", "llama4_text"
# At the usual size of weights, a leak in a convolution hides within the tolerance. At 0.3,
# rounding alone moves Qwen3-Next's weights by 1e-4.
large = partial(tiny, initializer_range=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_they_train_as_unpacked(kind):
    plan(dp=2, micro_batches=2)
    run_job(2, train, kind)
    assert_both_trained_as_unpacked(partial(large, kind))


def train(rank, kind):
    as_under_torchrun(rank)

    def make_trainer():
        model = large(kind)
        if Path("whole.pt").exists():
            model = type(model).from_pretrained("out/checkpoint-2")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return trainer_of("Trainer", model)

    train_and_resume(make_trainer)


def test_a_resume_that_would_lose_the_experts_is_refused():
    plan()
    trainer_of("Trainer", tiny("qwen3_next"), max_steps=2).train()
    with pytest.raises(PlanError, match=r"did not restore .*experts"):
        trainer_of("Trainer", tiny("qwen3_next")).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("kind", KINDS)
def test_they_need_packed_attention_which_leaves_other_batches_alone(kind):
    model = large(kind)
    rows = torch.arange(3, 43).view(2, 20)
    before = model(rows).logits
    pack = pack_of(rows, "cpu").as_hf
    if kind == "llama4_text":
        assert not torch.allclose(model(**pack()).logits[0], before.flatten(0, 1), atol=0.01)
    else:
        assert not samples_stay_apart(model)
    use_packed_attention(model)
    assert samples_stay_apart(model)
    torch.testing.assert_close(model(rows).logits, before)
    torch.testing.assert_close(model(**pack()).logits[0], before.flatten(0, 1), atol=1e-4, rtol=0)


def test_a_model_that_counts_positions_from_elsewhere_is_refused():
    plan()
    with pytest.raises(ConfigError, match="does not count positions from 0"):
        trainer_of("Trainer", tiny("roberta", is_decoder=True)).train()
    for kind, changes in ("bert", {"is_decoder": True}), ("doge", {}):
        assert trainer_of("Trainer", tiny(kind, **changes), max_steps=1).train().global_step == 1


def test_a_layer_whose_kernel_honours_seq_idx_gets_the_whole_pack():
    model = large("lfm2")
    layer = model.model.layers[0].conv
    plain = layer.forward
    widths = []

    def fused(hidden_states, *_, seq_idx=None, **__):
        widths.append(hidden_states.shape[1])
        sizes = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        return torch.cat([plain(piece) for piece in hidden_states.split(sizes, 1)], 1)

    layer.forward = fused
    use_packed_attention(model)
    assert samples_stay_apart(model)
    plan()
    batch = next(b for step in PackedReader("plan") for b in step if len(b.sample_ids) > 1)
    widths.clear()
    model(**batch.as_hf())
    assert widths == [len(batch.tokens)]
    assert not runs_samples_alone(model)


@pytest.mark.parametrize(
    "ignored, message",
    [("num_items_in_batch", "a mean over each pack"), ("shift_labels", "would miss targets")],
)
def test_a_loss_that_ignores_an_argument_is_refused(ignored, message):
    plan()
    model = tiny()
    loss = model.loss_function
    model.loss_function = lambda **given: loss(**given | {ignored: None})
    with pytest.raises(ConfigError, match=message):
        trainer_of("Trainer", model).train()
