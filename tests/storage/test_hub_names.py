"""A dataset, a tokenizer and a model on the hub are each read at the revision that is named."""

import json
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from support.corpora import write_jsonl
from support.hf_models import tiny
from support.hf_training import word_tokenizer

from packprep import ConfigError, PlanConfig, make_plan
from packprep.corpus.text.tokenizer import load_tokenizer
from packprep.costs.model import read_model
from packprep.storage.hub_names import split_revision


def test_only_a_name_on_the_hub_has_a_revision():
    assert split_revision("org/name#refs/pr/7") == ("org/name", {"revision": "refs/pr/7"})
    assert split_revision("gpt2@v1.0") == ("gpt2", {"revision": "v1.0"})
    Path("run#2").mkdir()
    for name in "org/name", "run#2", "./a#b", "/a/b@c", "org/name#":
        assert split_revision(name) == (name, {})


def test_a_dataset(monkeypatch):
    load = datasets.load_dataset
    write_jsonl("v1.jsonl", [{"input_ids": [1, 2]}] * 3)

    def load_dataset(name, config, revision, **more):
        assert (name, config) == ("org/name", "en")
        return load("json", data_files={"test": f"{revision}.jsonl"}, cache_dir="cache", **more)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    summary = make_plan("hf:org/name:en@test#v1", "plan", PlanConfig(seq_len=8))
    assert summary.figures["samples"] == 3


@pytest.fixture
def hub_cache(monkeypatch):
    """The hub's own cache, with a model at two commits. The tests are offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    home = Path("cache/models--org--name")
    (home / "refs").mkdir(parents=True)
    for tag, digit in ("main", "1"), ("v2", "2"):
        (home / "refs" / tag).write_text(digit * 40)
        folder = home / "snapshots" / (digit * 40)
        tokenizer = word_tokenizer()
        tokenizer.add_tokens(["text", tag])
        tokenizer.save_pretrained(folder)
        config = tiny().config.to_dict() | {"num_hidden_layers": int(digit)}
        (folder / "config.json").write_text(json.dumps(config))


def test_a_model_and_a_tokenizer(hub_cache):
    assert read_model("org/name").architecture.layers == 1
    assert read_model("org/name#v2").architecture.layers == 2
    assert "v2" not in load_tokenizer("org/name", False).loaded.get_vocab()
    assert "v2" in load_tokenizer("org/name#" + "2" * 40, False).loaded.get_vocab()
    with pytest.raises(ConfigError, match="org/name#v3"):
        read_model("org/name#v3")
    Path("org/name").mkdir(parents=True)
    with pytest.raises(ConfigError, match="a folder has no revisions"):
        load_tokenizer("org/name#v2", False)
