"""A model on a pack of trees has the gradient of their branches run alone."""

from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl
from support.bundles import random_rollouts
from support.corpora import write_jsonl
from support.hf_models import tiny, unpacked_loss
from support.hf_training import assert_trained_as_unpacked, trainer_of
from support.tiny_tokenizer import assistant, save_tokenizer, system, user
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from packprep import ConfigError, PackedReader, PlanConfig, make_plan
from packprep.runtime import use_packed_attention
from packprep.runtime.checks.leaks import samples_stay_apart
from packprep.runtime.hf import trees

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def plan(count=6, longest=30, **settings):
    rows, bundles = random_rollouts(1, count, longest=longest)
    settings = {"seq_len": 200, "global_batch_size": count, "bundle_by": "group"} | settings
    config = PlanConfig(share_prefixes=True, no_shuffle=True, ignore_keys=["reward"], **settings)
    make_plan(write_jsonl("data.jsonl", rows), "plan", config)
    return [[(row, 0, len(row["input_ids"])) for row in own] for own in bundles.values()]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def backward_on_plan(model):
    (step,) = PackedReader("plan")
    for batch in step:
        logits = model(**batch.as_hf(labels=False)).logits[0]
        losses = cross_entropy(logits, batch.labels, reduction="none")
        ((losses * batch.loss_weights).sum() * step.loss_scale).backward()


def assert_gradient_of_branches(branches, kind="llama"):
    packed, alone = tiny(kind), tiny(kind)
    use_packed_attention(packed)
    backward_on_plan(packed)
    unpacked_loss(alone, branches).backward()
    torch.testing.assert_close(gradients(packed), gradients(alone), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "llama4_text"])
@pytest.mark.parametrize("padding", [{}, {"tp": 4, "sequence_parallel": True}])
def test_the_gradient_is_that_of_the_branches_alone(kind, padding, monkeypatch):
    monkeypatch.setattr(trees, "_BLOCK", 5)
    bundles = plan(**padding)
    assert_gradient_of_branches([branch for own in bundles for branch in own], kind)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_each_turn_trains_as_the_model_would_see_it(name):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    end = "<|im_end|>" if name == "qwen3" else "<｜end▁of▁sentence｜>"  # noqa: RUF001
    folder = save_tokenizer(
        "tokenizer", template, change=lambda rust: rust.add_special_tokens([end]), eos_token=end
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats, expanded = [], []
    for turns in 3, 1, 4:
        messages = [system("Be brief.")]
        for turn in range(turns):
            messages.append(user(f"Question {turn}?"))
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
            answer = f"<think>\nThought {turn}.\n</think>\n\nAnswer {turn}."
            messages.append(assistant(answer))
            written = answer.removeprefix("<think>\n") if prompt.endswith("<think>\n") else answer
            before, after = tokenizer([prompt, written + end], add_special_tokens=False).input_ids
            after += tokenizer("\n" * (name == "qwen3"), add_special_tokens=False).input_ids
            mask = [0] * len(before) + [1] * (after.index(tokenizer.eos_token_id) + 1) + [0]
            row = {"input_ids": before + after, "loss_mask": mask[: len(before + after)]}
            expanded.append((row, 0, len(before + after)))
            assert "Thought" not in prompt
        chats.append({"messages": messages})
    settings = {"seq_len": 1024, "global_batch_size": 3, "turns": "each", "share_prefixes": True}
    make_plan(write_jsonl("data.jsonl", chats), "plan", PlanConfig(tokenizer=folder, **settings))
    assert sum(int(batch.cu_seqlens[-1]) for batch in PackedReader("plan")[0]) < 0.7 * sum(
        stop for *_, stop in expanded
    )
    assert_gradient_of_branches(expanded)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_supervised_trainer_takes_trees(kind):
    bundles = plan(12, global_batch_size=3, seq_len=128)
    trainer = trainer_of(kind, save_strategy="no")
    trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters()]
    trainer.train()
    steps = [[one for own in bundles[at : at + 3] for one in own] for at in range(0, 12, 3)]
    assert_trained_as_unpacked(trainer.model.state_dict(), steps=steps)


def varlen_attention(module, query, key, value, attention_mask, **keywords):
    """What FlashAttention's variable-length kernel is documented to compute."""
    spans = (pairwise(keywords[name].tolist()) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    outputs = []
    for (a, b), (c, d) in zip(*spans, strict=True):
        assert b - a <= keywords["max_length_q"]
        assert d - c <= keywords["max_length_k"]
        qkv = query[:, :, a:b], key[:, :, c:d], value[:, :, c:d]
        outputs.append(scaled_dot_product_attention(*qkv, causal_lower_right(b - a, d - c)))
    return torch.cat(outputs, 2).transpose(1, 2), None


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flash_flex_and_our_own_attention_agree():
    plan(seq_len=512)
    (batch,) = PackedReader("plan")[0]
    size = len(batch.tokens)
    qkv = tuple(torch.randn(3, 1, 2, size, 8, generator=torch.Generator().manual_seed(0)))
    ours = trees.attend_in_tree(torch.nn.Module(), qkv, batch.tree, trees.Reach())
    keywords = {name: value for name, value in batch.as_hf(False).items() if "mask" not in name}
    flash, _ = trees.over_trees(varlen_attention)(None, *qkv, None, **keywords)
    blocks = create_block_mask(batch.tree.mask_mod(), None, None, size, size, device="cpu")
    torch.testing.assert_close(flash, ours)
    torch.testing.assert_close(flex_attention(*qkv, block_mask=blocks).transpose(1, 2), ours)


def test_the_way_for_cuda_has_the_same_gradient(monkeypatch):
    """On a CPU, torch makes a mask of the flag that a GPU's kernel takes."""
    attend = trees._attend_piece

    def as_on_cuda(*arguments):
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            return list(attend(*arguments))

    monkeypatch.setattr(trees, "_attend_piece", as_on_cuda)
    monkeypatch.delattr(trees, "_reversed_mask")
    assert_gradient_of_branches([branch for own in plan() for branch in own])


def test_no_tensor_has_the_size_of_a_dense_mask():
    rows = [{"prompt_ids": [5] * 3000, "chosen_ids": [6] * 500, "rejected_ids": [7] * 500}]
    config = PlanConfig(seq_len=4096, global_batch_size=1, share_prefixes=True)
    make_plan(write_jsonl("data.jsonl", rows), "plan", config)
    model = tiny()
    use_packed_attention(model)
    (batch,) = PackedReader("plan")[0]
    with torch.profiler.profile(profile_memory=True) as profile:
        model.model(**batch.as_hf(labels=False)).last_hidden_state.sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 500 * 3000 * 4 / 2


def test_the_leak_check_covers_trees(monkeypatch):
    model = tiny()
    assert samples_stay_apart(model)
    assert not samples_stay_apart(model, trees=True)
    use_packed_attention(model)
    assert samples_stay_apart(model, trees=True)
    real = trees._reversed_mask
    monkeypatch.setattr(trees, "_reversed_mask", lambda q, k, _, like: real(q, k, 2, like))
    assert not samples_stay_apart(model, trees=True)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_model_that_knows_no_trees_stops_at_once(attention):
    plan()
    model = tiny()
    model.set_attn_implementation(attention)
    with pytest.raises(ConfigError, match=r"Call packprep\.runtime\.use_packed_attention"):
        backward_on_plan(model)


@pytest.mark.parametrize("kind", ["qwen3_next", "lfm2"])
def test_recurrent_layers_refuse_a_tree(kind):
    plan()
    model = tiny(kind)
    use_packed_attention(model)
    with pytest.raises(ConfigError, match=r"recurrent layers .* cannot attend along a tree"):
        backward_on_plan(model)
    with pytest.raises(ConfigError, match=r"recurrent layers .* cannot attend along a tree"):
        trainer_of("Trainer", tiny(kind)).train()
