"""TRL's preference trainers on a plan, beside the same trainers on padded batches of the text."""

import random
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from support.corpora import write_jsonl
from support.hf_models import GATED, QUIET, SIZES, tiny
from support.hf_training import DECAY, EPS, LR, allow_fsdp_on_cpus, train_and_resume
from support.jobs import as_under_torchrun, run_job
from support.tiny_tokenizer import assistant, save_tokenizer, user

from packprep import ConfigError, PlanConfig, make_plan
from packprep.runtime import with_plan

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "dpo.py")
BATCH = 6


def pairs(count=4 * BATCH + 1, as_chats=True, seed=0):
    """The last step has one pair, so a rank has none."""
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices("ab c", k=rng.randint(1, 25))).strip() + "."

    rows = [
        {"prompt": text(), "chosen": " " + text(), "rejected": " " + text()} for _ in range(count)
    ]
    if not as_chats:
        return rows
    turns = {"prompt": user, "chosen": assistant, "rejected": assistant}
    return [{name: [turns[name](text.strip())] for name, text in row.items()} for row in rows]


def unpaired(rows):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": number % 3 == 0}
        for number, row in enumerate(rows)
    ]


def plan(rows, name="plan", **settings):
    settings = {"seq_len": 256, "global_batch_size": BATCH, "no_shuffle": True} | settings
    config = PlanConfig(tokenizer=save_tokenizer("tokenizer", pad_token="<s>"), **settings)
    make_plan(write_jsonl(f"{name}.jsonl", rows), name, config)


def model_for(kind, family="llama"):
    if kind != "Reward":
        return tiny(family)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **GATED, num_labels=1, pad_token_id=0)
    return transformers.LlamaForSequenceClassification(config)


def reference_model(family="llama"):
    """Not the policy, so that the first step's loss already depends on it."""
    model = tiny(family)
    with torch.no_grad():
        model.lm_head.weight *= 1.5
    return model


def trainer_of(kind, data, family="llama", has_reference=True, evaluated=None, **changes):
    """`data` is a plan's name, or else rows for TRL's own trainer."""
    settings = {"learning_rate": LR, "adam_epsilon": EPS, "weight_decay": DECAY, "max_grad_norm": 0}
    settings |= {"lr_scheduler_type": "constant", "num_train_epochs": 1, "logging_steps": 1}
    settings |= {"bf16": False, "gradient_checkpointing": False, "optim": "adamw_torch", **QUIET}
    trainer_class = getattr(trl, f"{kind}Trainer")
    given = {"processing_class": transformers.AutoTokenizer.from_pretrained("tokenizer")}
    if kind != "Reward" and has_reference:
        given["ref_model"] = reference_model(family)
    if isinstance(data, str):
        trainer_class = with_plan(trainer_class)
        given |= {"plan": data, "eval_dataset": evaluated}
        settings |= {"save_steps": 2}
    else:
        given["train_dataset"] = Dataset.from_list(data)
        given["eval_dataset"] = evaluated and Dataset.from_list(evaluated)
        settings |= {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
        settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
    args = getattr(trl, f"{kind}Config")(**settings | changes)
    with mock.patch.object(Dataset, "shuffle", lambda rows, **_: rows):  # KTO's always would
        trainer = trainer_class(model=model_for(kind, family), args=args, **given)
    trainer.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters()]
    return trainer


def trained(*arguments, **keywords):
    trainer = trainer_of(*arguments, **keywords)
    trainer.train()
    return trainer


def assert_same_weights(weights, padded, kind):
    torch.testing.assert_close(weights, padded.model.state_dict(), atol=1e-5, rtol=0)
    name = "model.layers.0.self_attn.v_proj.weight"
    assert (weights[name] - model_for(kind).state_dict()[name]).abs().max() > 1e-3


def assert_same_logs(found, wanted, but=()):
    assert len(found) == len(wanted)
    for own, same in zip(found[:-1], wanted[:-1], strict=True):
        assert own.keys() == same.keys()
        for name in own.keys() - set(but):
            assert own[name] == pytest.approx(same[name], abs=2e-4, rel=1e-4), name


KINDS = {"DPO": {}, "Reward": {}, "KTO": {"loss_type": "apo_zero_unpaired"}}


@pytest.mark.parametrize(
    ("kind", "shares"),
    [("DPO", False), ("DPO", True), ("Reward", False), ("Reward", True), ("KTO", False)],
)
def test_two_ranks_train_as_trl_does_also_across_a_resume(kind, shares):
    rows = unpaired(pairs()) if kind == "KTO" else pairs()
    plan(rows, dp=2, share_prefixes=shares)
    run_job(2, train_on_ranks, kind, KINDS[kind])
    padded = trained(kind, rows, **KINDS[kind])
    for name in "whole", "resumed":
        assert_same_weights(torch.load(f"{name}.pt"), padded, kind)
    # TRL counts its tokens anew after a resume.
    assert_same_logs(torch.load("logs.pt"), padded.state.log_history, but=["num_tokens"])


def train_on_ranks(rank, kind, changes):
    as_under_torchrun(rank)
    if "fsdp" in changes:
        allow_fsdp_on_cpus()
    trainer = train_and_resume(lambda: trainer_of(kind, "plan", **changes))
    if rank == 0:
        torch.save(trainer.state.log_history, "logs.pt")


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_fsdp_trains_as_trl_does(kind):
    rows = pairs()
    plan(rows, dp=2, share_prefixes=True)
    run_job(2, train_on_ranks, kind, {"fsdp": True, "fsdp_config": {"version": 2}})
    assert_same_weights(torch.load("resumed.pt"), trained(kind, rows), kind)


def test_the_plain_example_trains_as_trl_does():
    rows = pairs()
    plan(rows, dp=2, share_prefixes=True)
    tiny().save_pretrained("model")
    run_job(2, run_example)
    padded = trainer_of("DPO", rows)
    padded.ref_model.load_state_dict(tiny().state_dict())
    padded.train()
    weights = transformers.AutoModelForCausalLM.from_pretrained("trained").state_dict()
    assert_same_weights(weights, padded, "DPO")


def run_example(_):
    runpy.run_path(EXAMPLE)["main"](["plan", "model", "trained", f"--lr={LR}", f"--eps={EPS}"])


OPTIONS = [
    ("DPO", {"loss_type": ["ipo", "hinge"], "loss_weights": [0.1, 1.0], "beta": 0.3}),
    ("DPO", {"loss_type": ["robust"], "label_smoothing": 0.2, "use_weighting": True}),
    ("DPO", {"ld_alpha": 0.5, "f_divergence_type": "js_divergence"}),
    ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 2, "gradient_checkpointing": True}),
    ("DPO", {"precompute_ref_log_probs": True, "has_reference": False}),
    ("DPO", {"family": "mistral"}),
    ("Reward", {"center_rewards_coefficient": 0.5}),
    ("KTO", {"loss_type": "apo_zero_unpaired", "desirable_weight": 2.0, "beta": 0.3}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_trls_options_mean_the_same(kind, options):
    rows = pairs(3 * BATCH, as_chats=False)
    if kind == "Reward":
        rows = [row | {"margin": number / 10} for number, row in enumerate(rows)]
    if kind == "KTO":
        rows = unpaired(rows)
    plan(rows, seq_len=128, share_prefixes=kind != "KTO")
    planned, padded = (trained(kind, data, **options) for data in ("plan", rows))
    assert len(planned.reader[0]) > 1
    assert_same_weights(planned.model.state_dict(), padded, kind)
    assert_same_logs(planned.state.log_history, padded.state.log_history)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_gives_trls_figures(kind):
    rows, held = ((unpaired if kind == "KTO" else list)(pairs(2 * BATCH, seed=n)) for n in (0, 1))
    plan(rows)
    plan(held, "held", share_prefixes=kind != "KTO")
    found = trainer_of(kind, "plan", evaluated="held", **KINDS[kind]).evaluate()
    wanted = trainer_of(kind, rows, evaluated=held, **KINDS[kind]).evaluate()
    for name in wanted:
        if not any(word in name for word in ("runtime", "second", "preparation")):
            assert found[name] == pytest.approx(wanted[name], abs=1e-4, rel=1e-4), name


def test_ktos_divergence_is_trls_where_both_mismatch_the_same_rows():
    """With two rows in a step, each prompt can get only the other's answer."""
    rows = unpaired(pairs(12))
    plan(rows, global_batch_size=2, max_samples_per_pack=1)
    planned = trained("KTO", "plan")
    padded = trained("KTO", rows, per_device_train_batch_size=2)
    assert max(log.get("kl", 0) for log in padded.state.log_history) > 0.01
    assert_same_weights(planned.model.state_dict(), padded, "KTO")
    assert_same_logs(planned.state.log_history, padded.state.log_history)


def test_stored_reference_values_stand_in_for_the_model():
    rows = pairs(2 * BATCH, as_chats=False)
    stored = [row | {"ref_chosen_logps": -30.0, "ref_rejected_logps": -50.0} for row in rows]
    plan(stored, share_prefixes=True)
    trainer = trained("DPO", "plan", has_reference=False, precompute_ref_log_probs=True)
    log = trainer.state.log_history[0]
    assert log["rewards/chosen"] == pytest.approx(0.1 * (log["logps/chosen"] + 30), rel=1e-4)
    assert log["rewards/rejected"] == pytest.approx(0.1 * (log["logps/rejected"] + 50), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "message"),
    [
        ("DPO", unpaired(pairs()), {}, "needs every sample to be a pair"),
        ("Reward", pairs(), {"column": "chosen"}, "needs every sample to be a pair"),
        ("KTO", pairs(), {"column": "chosen"}, "KTO needs answers to avoid"),
        ("DPO", pairs(), {"loss_mean": "sample"}, "knows no weights"),
        ("Reward", [*pairs(), pairs()[0] | {"margin": 1}], {}, "Only some .* have a margin"),
        ("SFT", pairs(), {}, "preference pairs, and the trainer's loss would teach every answer"),
    ],
)
def test_a_plan_that_the_loss_would_misread_is_refused(kind, rows, settings, message):
    plan(rows, **settings)
    with pytest.raises(ConfigError, match=message):
        trainer_of(kind, "plan", has_reference=kind != "SFT")
