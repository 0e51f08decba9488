"""A setting of a trainer or an adapter is obeyed, refused or warned of, and never just ignored."""

from types import SimpleNamespace

import pytest
from datasets import Dataset
from support.corpora import write_jsonl
from support.hf_models import QUIET, plan, tiny
from support.megatron_setup import megatron_config
from transformers import ByT5Tokenizer, Trainer, TrainingArguments, default_data_collator
from trl import SFTConfig, SFTTrainer

from packprep import ConfigError, PackedReader, PlanConfig, make_plan
from packprep.runtime import get_batch_on_this_rank_for_sequence_packing as get_batch
from packprep.runtime import packed_seq_params, with_plan, wrap_data_iterator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Megatron misses its GPU libraries
ROWS = Dataset.from_dict({"input_ids": [[5, 6, 7]]})


def sft_trainer(settings, **keywords):
    args = SFTConfig(bf16=False, **QUIET | {"per_device_train_batch_size": 1} | settings)
    keywords = {"plan": "plan", "processing_class": ByT5Tokenizer(), **keywords}
    return with_plan(SFTTrainer)(tiny(), args, **keywords)


class OwnArguments(Trainer):
    def __init__(self, model, size, **keywords):
        args = TrainingArguments(**QUIET | {"per_device_train_batch_size": size})
        super().__init__(model, args, **keywords)


class Distilling(Trainer):
    def __init__(self, teacher, *args, **kwargs):
        super().__init__(*args, **kwargs)


def test_a_batch_size_is_refused_however_it_is_given():
    plan(9)
    args = TrainingArguments(**QUIET | {"per_device_train_batch_size": 4})
    with pytest.raises(ConfigError, match="per_device_train_batch_size=4"):
        with_plan(Distilling)(tiny(), tiny(), args, plan="plan")
    with pytest.raises(ConfigError, match="per_device_train_batch_size=4"):
        with_plan(OwnArguments)(tiny(), size=4, plan="plan")
    assert args.per_device_train_batch_size == 4


@pytest.mark.parametrize(
    "name, value",
    [
        ("per_device_train_batch_size", 4),
        ("per_device_train_batch_size", 8),
        ("gradient_accumulation_steps", 2),
        ("max_length", 29),
    ],
)
def test_a_setting_that_is_changed_later_is_refused(name, value):
    plan(9)
    trainer = sft_trainer({})
    setattr(trainer.args, name, value)
    with pytest.raises(ConfigError, match=f"{name}={value}"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_other_data_is_refused_however_it_is_given():
    plan(9)
    args = TrainingArguments(**QUIET)
    with pytest.raises(ConfigError, match="both give the data"):
        with_plan(Trainer)(tiny(), args, None, ROWS, plan="plan")
    with pytest.raises(ConfigError, match="data_collator has no effect"):
        with_plan(Trainer)(tiny(), args, default_data_collator, plan="plan")
    trainer = with_plan(Trainer)(tiny(), args, None, None, plan="plan")
    trainer.train_dataset = ROWS
    with pytest.raises(ConfigError, match="both give the data"):
        trainer.train()


@pytest.mark.parametrize(
    "settings, keywords, message",
    [
        (
            {"max_length": 29},
            {},
            "max_length=29 does not cut the plan's pieces, which have up to 30",
        ),
        ({"dataset_text_field": "body"}, {}, "dataset_text_field='body' has no effect"),
        ({}, {"formatting_func": str}, "formatting_func has no effect"),
        ({}, {"data_collator": default_data_collator}, "data_collator has no effect"),
    ],
)
def test_what_would_change_the_data_is_refused_unless_evaluation_has_it(
    settings, keywords, message, caplog
):
    plan(9)
    with pytest.raises(ConfigError, match=message):
        sft_trainer(settings, **keywords)
    sft_trainer(settings, eval_dataset=ROWS, **keywords)
    assert message in caplog.text


def test_the_others_are_warned_of_once(caplog):
    plan(9)
    sft_trainer({"max_length": 30})
    assert not [record for record in caplog.records if record.name == "packprep"]
    settings = {"per_device_train_batch_size": 8, "data_seed": 1, "dataloader_num_workers": 2}
    sft_trainer(settings, reader_options={"prefetch": 4}).train()
    for name, value in settings.items():
        assert caplog.text.count(f"{name}={value}") == 1
    assert caplog.text.count("prefetch has no effect") == 1
    make_plan(Dataset.from_dict({"input_ids": [[5] * 1025]}), "long", PlanConfig(seq_len=2048))
    sft_trainer({}, plan="long")
    assert "max_length=1024 does not cut the plan's pieces, which have up to 1,025" in caplog.text


def test_megatrons_settings_are_not_ignored():
    config = plan(9, tp=2, sequence_parallel=True)
    reader = PackedReader("plan")
    sharded = {"tensor_model_parallel_size": 4, "sequence_parallel": True}
    with pytest.raises(ConfigError, match="Plan with --tp 4 and --sequence-parallel"):
        wrap_data_iterator(reader, megatron_config(config, **sharded), 1)
    for settings in sharded, {"pipeline_model_parallel_size": 4}:
        with pytest.raises(ConfigError, match="parallel_size is 4, and its group has 1 rank"):
            wrap_data_iterator(
                iter([]), SimpleNamespace(max_seqlen_per_dp_cp_rank=8, **settings), 0
            )
    batch = reader[0][0]
    with pytest.raises(ConfigError, match=r"cp_layout must be .* not 'zig-zag'"):
        get_batch(iter([batch.as_megatron()]), cp_layout="zig-zag")
    with pytest.raises(ConfigError, match="has no field cp_grup"):
        packed_seq_params(batch, cp_grup=None)


def test_megatron_refuses_a_plan_with_trees():
    rows = [{"task": 1, "input_ids": [5, 6, 7, last]} for last in (8, 9)]
    config = PlanConfig(seq_len=32, bundle_by="task", share_prefixes=True)
    make_plan(write_jsonl("data.jsonl", rows), "plan", config)
    with pytest.raises(ConfigError, match="Megatron's attention cannot attend along a tree"):
        wrap_data_iterator(PackedReader("plan"), megatron_config(config), 1)


def test_a_plan_with_a_cost_of_exchange_resumes_without_cp():
    plan(9, cp=2, cp_exchange=0.5, overlong="split", max_sample_len=16)
    reader = PackedReader("plan", dp_rank=0, dp_size=1, cp_size=1, elastic=True)
    assert sum(int(batch.cu_seqlens[-1]) for step in reader for batch in step) == 45
