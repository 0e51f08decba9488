"""The fast engine gives the ids and the places of the reference, or leaves the text to it."""

import json
import random
import sys
from functools import cache
from pathlib import Path

import pytest
from support.shown import show_row
from support.tiny_tokenizer import assistant, save_tokenizer, user
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from packprep import ConfigError, PlanConfig, make_plan
from packprep.corpus.text.engines import RustEngine, fastest_engine
from packprep.corpus.text.fast import engine as fast
from packprep.corpus.text.fast.kinds import SPLITS

ATOMS = [
    *(
        " ",
        " ",
        "  ",
        " " * 9,
        "\n",
        "\r\n",
        "\t",
        "\xa0",
        "\u3000",
        "\u2028",
        "\x85",
        "\x1c",
        "\0",
    ),
    *("the", "The", "HTTPServer", "x_y", "'s", "'S", "'ll", "'\u017f", "7", "12345", "½", "²", "٣"),
    *("():", "//", "/", "...", "$", "中文", "かな", "한글", "العَرَبِيَّة", "हिन्दी", "\u095c", "ไทย"),
    *("é", "e\u0301", "\u0301", "\u212b", "😀", "👩\u200d👩\u200d👧", "🇸🇪", "\ufeff", "\U000e0041"),
    *("<|end|>", "<|end", "<|endé|>", "<left>", "<right>", "<think>"),
]


def random_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(ATOMS, k=rng.randint(0, 14))) for _ in range(count)]


def random_spans(rng, text):
    edges = sorted(rng.sample(range(len(text) + 1), min(rng.choice([0, 2, 4]), len(text))))
    return list(zip(edges[::2], edges[1::2], strict=False))


@cache
def vocabulary():
    """Its tokens span words, so every cut that a pattern makes or misses shows in the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(random_texts(0, 2000), trainer)
    return backend.to_str()


def reference(kind="GPT-2", normalizes=False):
    backend = Tokenizer.from_str(vocabulary())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[kind]]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last]) if steps else last
    if normalizes:
        backend.normalizer = normalizers.NFC()
        backend.model.ignore_merges = True
    backend.add_special_tokens(["<|end|>", "<|endé|>"])
    stripping = [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)]
    backend.add_tokens([*stripping, "<think>", " " * 4])
    return backend


def assert_equal(backend, texts, spans):
    engine = fastest_engine(backend)
    assert engine.name.startswith("fastokens")
    expected = RustEngine(backend).encode(texts, spans)
    for text, found, wanted in zip(texts, engine.encode(texts, spans), expected, strict=True):
        assert (found.ids.tolist(), found.places) == (wanted.ids.tolist(), wanted.places), text


@pytest.mark.parametrize("kind", SPLITS)
@pytest.mark.parametrize("normalizes", [False, True])
def test_ids_and_places_are_those_of_the_reference(kind, normalizes):
    rng = random.Random(1)
    texts = random_texts(kind, 2500)
    spans = [random_spans(rng, text) for text in texts]
    backend = reference(kind, normalizes)
    assert_equal(backend, texts, spans)
    left = fast.FastEngine(backend).encode(texts, spans).count(None)
    assert left < len(texts) * (0.6 if normalizes else 0.4)


def test_a_vocabulary_may_lack_a_byte():
    config = json.loads(reference().to_str())
    model = config["model"]
    model["vocab"]["unused"] = model["vocab"].pop("$")
    model["merges"] = [pair for pair in model["merges"] if "$" not in pair]
    texts = random_texts(2, 500)
    assert_equal(Tokenizer.from_str(json.dumps(config)), texts, [[]] * len(texts))


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda b: setattr(b, "normalizer", normalizers.NFKC()), "its normalizer"),
        (lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.ByteLevel()), "its pre-tokenizer"),
        (lambda b: setattr(b, "pre_tokenizer", pre_tokenizers.Metaspace()), "its pre-tokenizer"),
        (lambda b: setattr(b, "pre_tokenizer", None), "its pre-tokenizer"),
        (lambda b: setattr(b, "model", models.Unigram()), "a Unigram model"),
        (lambda b: setattr(b.model, "byte_fallback", True), "not byte-level"),
        (lambda b: b.add_tokens([AddedToken("to", single_word=True)]), "whole words"),
        (lambda b: setattr(b, "encode_special_tokens", True), "split_special_tokens"),
    ],
)
def test_other_kinds_get_the_reference_and_say_why(change, reason):
    backend = reference()
    change(backend)
    name = fastest_engine(backend).name
    assert name.startswith("tokenizers") and reason in name


def test_without_the_library_the_reference_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    assert "pip install" in fastest_engine(reference()).name


def test_a_disagreement_stops_the_scan():
    engine = fast.FastEngine(reference("Llama 3"))
    engine._reference = reference("Qwen 2")
    with pytest.raises(ConfigError, match=r"different ids .*12345.* --reference-tokenizer"):
        engine.encode(["", "the 12345"], [[], []])


def test_both_engines_make_one_plan_and_say_which_ran():
    save_tokenizer("tiny")
    texts = [text for text in random_texts(3, 200) if text.strip() and "\0" not in text]
    rows = [{"messages": [user(text), assistant(f"{text}!")]} for text in texts]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shards = []
    for name, only_reference in ("fastokens", False), ("tokenizers", True):
        config = PlanConfig(seq_len=1024, tokenizer="tiny", reference_tokenizer=only_reference)
        assert f"Tokenized by: {name} " in str(make_plan("a.jsonl", name, config))
        shards.append({path.name: path.read_bytes() for path in Path(name, "packs").iterdir()})
    assert shards[0] == shards[1]


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_a_stencil_finds_the_answers_that_rendering_again_finds(body, monkeypatch):
    from support.tiny_tokenizer import chatml

    from packprep.corpus.text.template.stencil import Stencil

    tiny = save_tokenizer("tiny", chatml(body))
    texts = iter(
        [f" {text}a\n" if n % 2 else f"a{text}" for n, text in enumerate(random_texts(4, 800))]
    )
    rows = [{"messages": [role(next(texts)) for role in [user, assistant] * 2]} for _ in range(200)]
    fits = []
    fit = Stencil.fit
    monkeypatch.setattr(Stencil, "fit", lambda *args: fits.append(fit(*args)) or fits[-1])
    found = [show_row(tiny, row) for row in rows]
    assert sum(map(bool, fits)) > 100
    monkeypatch.setattr(Stencil, "fit", lambda *args: None)
    assert found == [show_row(tiny, row) for row in rows]
