"""From axolotl's own config file and entry point, a plan trains as its samples do alone."""

import json
import os
from pathlib import Path

import pytest
import torch
from axolotl.cli.train import do_cli
from axolotl.loaders import ModelLoader
from safetensors.torch import load_file
from support.hf_models import tiny
from support.hf_training import (
    EPS,
    LR,
    STEPS,
    assert_trained_as_unpacked,
    pieces_by_step,
    plan,
    word_tokenizer,
)
from support.jobs import all_raise, as_under_torchrun, run_job
from support.whole_run import assert_exact_means, held_pieces, plan_sources

from packprep import ConfigError

CONFIG = {
    "plugins": ["packprep.runtime.axolotl.PlanPlugin"],
    "packprep_plan": "plan",
    "base_model": "model",
    "sequence_len": 64,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "optimizer": "adamw_torch",
    "learning_rate": LR,
    "adam_epsilon": EPS,
    "weight_decay": 0,
    "max_grad_norm": 0,
    "lr_scheduler": "constant",
    "warmup_steps": 0,
    "bf16": False,
    "save_steps": 2,
    "special_tokens": {"pad_token": "<eos>"},
    "output_dir": "whole",
}


def write(name, **changes):
    tiny().save_pretrained("model")
    word_tokenizer().save_pretrained("model")
    Path(name).write_text(json.dumps(CONFIG | changes))


@pytest.mark.parametrize("steps", STEPS)
def test_ddp(steps):
    plan(dp=2, **STEPS[steps])
    write("whole.yaml")
    write("resumed.yaml", output_dir="resumed", resume_from_checkpoint="whole/checkpoint-2")
    names = "whole", "resumed"
    for name in names:
        run_job(2, train, f"{name}.yaml")
    weights = [load_file(f"{name}/model.safetensors") for name in names]
    assert_trained_as_unpacked(*weights, decay=0)


def test_evaluation_and_a_second_stage_with_a_skipped_step():
    plan_sources(dp=2, holdout=12, micro_batches=1)
    plan_sources(name="next", after="plan", after_step=3, dp=2, micro_batches=3)
    write("first.yaml", max_steps=2, packprep_skip_steps=[1])
    second = {"packprep_plan": "next", "packprep_eval_plan": "next/holdout", "eval_steps": 1}
    write("next.yaml", **second, output_dir="next-out", resume_from_checkpoint="whole/checkpoint-2")
    for name in "first.yaml", "next.yaml":
        run_job(2, train, name)
    first = pieces_by_step()
    steps = [first[0], first[2], *pieces_by_step("next")]
    weights = load_file("next-out/model.safetensors")
    assert_trained_as_unpacked(weights, decay=0, steps=steps)
    model = tiny()
    model.load_state_dict(weights)
    state = json.loads(Path(f"next-out/checkpoint-{len(steps)}/trainer_state.json").read_text())
    assert_exact_means(state["log_history"][-1], "eval_loss", model, held_pieces())


def train(rank, config):
    as_under_torchrun(rank)
    os.environ["ACCELERATE_USE_CPU"] = "true"
    torch.cuda.can_device_access_peer = lambda *_: True
    choose_devices = ModelLoader._set_device_map_config

    def choose_no_gpu(loader):
        choose_devices(loader)
        loader.model_kwargs.pop("device_map", None)

    ModelLoader._set_device_map_config = choose_no_gpu
    do_cli(config)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"datasets": [{"path": "more"}]}, "datasets would have no effect"),
        ({"sample_packing": True}, "already packed"),
        ({"sequence_len": 16}, "does not cut the plan's pieces"),
        ({"gradient_accumulation_steps": 2}, "The plan sets a step's size"),
    ],
)
def test_what_would_train_wrongly_is_refused(changes, message):
    plan()
    write("config.yaml", **changes)
    run_job(1, refused, message)


def refused(rank, message):
    with all_raise(ConfigError, message):
        train(rank, "config.yaml")
