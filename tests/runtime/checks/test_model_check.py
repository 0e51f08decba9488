"""The adapters refuse a model or a tokenizer that does not suit the plan."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.corpora import write_arrow
from support.hf_models import GATED, QUIET, SIZES, Adapted, fsdp1, fsdp2, plan, tiny
from support.jobs import all_raise, run_job
from support.megatron_setup import megatron_config
from support.tiny_tokenizer import save_tokenizer
from transformers import AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from packprep import ConfigError, PackedReader, PlanConfig, make_plan
from packprep.runtime import with_plan, wrap_data_iterator
from packprep.storage.durable import digest

ONCE = QUIET | {"num_train_epochs": 1, "save_strategy": "no", "per_device_train_batch_size": 1}
TOO_SMALL = "token id 1,000, and the model's vocabulary has only 1,000 tokens"


def trainer(model=None, plan="plan", **keywords):
    return with_plan(Trainer)(model, TrainingArguments(**ONCE), plan=plan, **keywords)


def resized(rows=1000, logits=1000):
    """Its config says 1,000 whatever its layers have."""
    model = tiny()
    model.model.embed_tokens.weight = torch.nn.Parameter(torch.randn(rows, 32))
    model.lm_head = torch.nn.Linear(32, logits)
    return model


def multimodal(**text):
    vision = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        text_config=SIZES | GATED | text | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model"},
    )
    return transformers.LlavaForConditionalGeneration(config)


MODELS = {
    "plain": tiny,
    "small embeddings": lambda: resized(logits=1024),
    "small output layer": lambda: resized(rows=1024),
    "adapted": lambda: Adapted(tiny()),
    "compiled": lambda: torch.compile(tiny()),
    "multimodal": multimodal,
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_vocabulary_that_is_too_small_is_refused(kind):
    plan(999, "fits")
    trainer(MODELS[kind](), "fits")
    plan(1000)
    with pytest.raises(ConfigError, match=TOO_SMALL):
        trainer(MODELS[kind]())


def test_the_layers_count_and_not_the_config():
    plan(1023)
    trainer(resized(1024, 1024))


def test_each_model_from_model_init_is_checked():
    plan(1000)
    models = [tiny(), resized(1024, 1024)]
    made = trainer(model_init=lambda: models.pop())
    with pytest.raises(ConfigError, match=TOO_SMALL):
        made.train()


def test_a_pad_id_beyond_the_vocabulary_is_refused():
    config = plan(999)
    trainer(tiny(), reader_options={"pad_id": 999})
    with pytest.raises(ConfigError, match=r"pad_id is 1,000, .* only 1,000 tokens"):
        trainer(tiny(), reader_options={"pad_id": 1000})
    theirs = megatron_config(config, vocab_size=1000)
    with pytest.raises(ConfigError, match="pad_id is 1,000"):
        wrap_data_iterator(PackedReader("plan", pad_id=1000), theirs, 1)


def test_another_tokenizer_is_refused():
    save_tokenizer("words")
    corpus = write_arrow("data.arrow", [{"text": "Hello there."}] * 4)
    make_plan(corpus, "plan", PlanConfig(seq_len=32, tokenizer="words"))
    longer = AutoTokenizer.from_pretrained("words")
    longer.add_tokens(["<new>"])
    trainer(tiny(), processing_class=longer)
    other = transformers.ByT5Tokenizer()
    for processing_class in other, SimpleNamespace(tokenizer=other):
        with pytest.raises(ConfigError, match=r"tokenized with .*words, and the model's tokenizer"):
            trainer(tiny(), processing_class=processing_class)
    with pytest.raises(ConfigError, match="has another vocabulary"):
        with_plan(SFTTrainer)(
            tiny(), SFTConfig(bf16=False, **ONCE), processing_class=other, plan="plan"
        )


@pytest.mark.parametrize("context, warnings", [(30, 0), (29, 1)])
def test_a_piece_beyond_the_context_is_warned_of_once(context, warnings, caplog):
    config = plan(9)
    model = tiny()
    model.config.max_position_embeddings = context
    reader = PackedReader("plan")
    theirs = megatron_config(config, max_position_embeddings=context)
    for run in (
        lambda: trainer(model).train(),
        lambda: trainer(multimodal(max_position_embeddings=context)),
        lambda: [wrap_data_iterator(reader, theirs, 1) for _ in range(3)],
    ):
        caplog.clear()
        run()
        assert caplog.text.count("piece of 30 tokens, and the model's context is") == warnings


def test_megatrons_padded_vocabulary_counts():
    config = plan(1000)
    padded = megatron_config(config, vocab_size=1000, padded_vocab_size=1024)
    assert wrap_data_iterator(PackedReader("plan"), padded, 1)[1] == 1
    with pytest.raises(ConfigError, match=TOO_SMALL):
        wrap_data_iterator(PackedReader("plan"), megatron_config(config, vocab_size=1000), 1)


def make_old(name):
    """Take out what earlier releases did not record."""
    path = Path(name) / "manifest.json"
    fields = json.loads(path.read_text())
    for key in "largest_token", "longest_piece", "vocabulary", "checksum":
        del fields[key]
    path.write_text(json.dumps(fields | {"checksum": digest(fields)}))


def test_a_plan_of_an_earlier_release_is_checked_as_it_is_read(caplog):
    plan(1000)
    make_old("plan")
    model = tiny()
    model.config.max_position_embeddings = 2
    made = trainer(model)
    with pytest.raises(ConfigError, match=TOO_SMALL):
        made.train()
    assert made.state.global_step == 2
    assert caplog.text.count("the model's context is 2") == 1


def test_an_id_that_is_only_a_label_or_only_in_the_users_samples_is_found():
    config = plan(1000, "cut", max_sample_len=29, overlong="truncate")
    make_old("cut")
    plan(9)
    samples = [[5, 6, 7]] * 5 + [[1000] * 30]
    theirs = megatron_config(config, vocab_size=1000)
    for reader in PackedReader("cut"), PackedReader("plan", reroute=True, samples=samples):
        wrap_data_iterator(reader, theirs, 1, step=1)
        with pytest.raises(ConfigError, match=TOO_SMALL):
            wrap_data_iterator(reader, theirs, 1, step=2)


def test_all_ranks_refuse_alike():
    plan(1000, dp=2)
    plan(999, "fits", dp=2)
    config = plan(1000, "old", dp=2)
    make_old("old")
    run_job(2, refuse_together, config)


def refuse_together(rank, config):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    for model in fsdp2(None, True), fsdp1(None, True), fsdp1(None, False):
        trainer(model, "fits")
        with all_raise(ConfigError, TOO_SMALL):
            trainer(model)
    with all_raise(ConfigError, f"On rank 1: .*{TOO_SMALL}"):
        trainer(tiny() if rank else resized(1024, 1024))
    with all_raise(ConfigError, TOO_SMALL):  # only one rank has that sample
        trainer(tiny(), "old").train()
    with all_raise(ConfigError, TOO_SMALL):
        theirs = megatron_config(config, vocab_size=1000)
        wrap_data_iterator(PackedReader("old"), theirs, 1, step=2)
