"""The kinds of tokenizer for which fastokens was shown to give the ids of `tokenizers`.

A kind is what a tokenizer.json says beside its vocabulary. The tests and `benchmarks/equal_ids.py`
compare the two engines under every row of `SPLITS`.
"""

from typing import Any

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_OR_PATH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


def _cased_words(suffix: str) -> str:
    return _any_of(f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}")


# The patterns that cut a text into words, in turn, by a model that has them. GPT-2's is built in.
SPLITS: dict[str, tuple[str, ...]] = {
    "GPT-2": (),
    "Llama 3": (_any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS, _SPACES),),
    "Qwen 2": (_any_of(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _MARKS, _SPACES),),
    "Qwen 3.5": (
        _any_of(
            _SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES
        ),
    ),
    "gpt-oss": (_any_of(_cased_words(_SUFFIX + "?"), r"\p{N}{1,3}", _MARKS_OR_PATH, _SPACES),),
    "Mistral NeMo": (_any_of(_cased_words(""), r"\p{N}", _MARKS_OR_PATH, _SPACES),),
    "DeepSeek-V3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        _any_of(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+",
            " ?[\\p{P}\\p{S}]+[\r\n]*",
            "\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
    ),
}
_RARE_OPTIONS = "dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"


def unproven_part(config: dict[str, Any]) -> str | None:
    """What keeps this tokenizer.json from the fast engine, if anything does."""
    model = config["model"]
    if model["type"] != "BPE":
        return f"a {model['type']} model"
    if any(model.get(option) for option in _RARE_OPTIONS):
        return "BPE that is not byte-level"
    if normalizers_of(config) not in ([], [{"type": "NFC"}]):
        return "its normalizer"
    if _patterns_of(_steps(config["pre_tokenizer"], "pretokenizers")) not in SPLITS.values():
        return "its pre-tokenizer"
    if any(token["single_word"] for token in config["added_tokens"]):
        return "added tokens that must be whole words"
    return None


def normalizers_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    return _steps(config["normalizer"], "normalizers")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return list(stage[key]) if stage["type"] == "Sequence" else [stage]


def _patterns_of(steps: list[dict[str, Any]]) -> tuple[str | None, ...] | None:
    """None unless the steps only cut at patterns, and then turn the words into bytes."""
    if not steps:
        return None
    *splits, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"] or last["use_regex"] == bool(splits):
        return None
    for split in splits:
        if split["type"] != "Split" or split["behavior"] != "Isolated" or split["invert"]:
            return None
    return tuple(split["pattern"].get("Regex") for split in splits)
