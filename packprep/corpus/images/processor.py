"""Load the parts of a processor that images need. The whole one would need torchvision too."""

import copy
import json
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from packprep.corpus.images.families import FAMILIES, Family, Qwen
from packprep.corpus.text.tokenizer import absolute_if_local
from packprep.errors import ConfigError
from packprep.storage.hub_names import split_revision

_KNOWN = "Qwen2-VL to Qwen3-VL, SmolVLM, Idefics 3, Gemma 3 and LLaVA 1.5"
_NO_RULE = "processor_class", "image_processor_type", "transformers_version"


@dataclass(frozen=True)
class Processor:
    kind: str  # a key of `FAMILIES`
    family: Family
    templates: dict[str, str]

    def describe(self) -> str:
        """All that decides an image's tokens and pixels, wherever it was loaded from."""
        saved = {key: value for key, value in self.family.saved.items() if _is_plain(value)}
        settings = saved | self.family.images.to_dict()
        rule = {key: value for key, value in settings.items() if key not in _NO_RULE}
        return json.dumps([self.kind, rule], sort_keys=True, default=str)


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float) or value in ("default", "full")


def require_pillow() -> None:
    if not (find_spec("PIL") and find_spec("transformers")):
        raise ConfigError(
            'Images need Pillow and transformers. In packprep\'s clone: pip install ".[images]"'
        )


def load_processor(name: str, min_pixels: int | None, max_pixels: int | None) -> Processor:
    require_pillow()
    from transformers import AutoImageProcessor, ProcessorMixin

    place, pin = split_revision(absolute_if_local(name))
    try:
        images = AutoImageProcessor.from_pretrained(place, trust_remote_code=False, **pin)
        saved = ProcessorMixin.get_processor_dict(place, **pin)[0]
        own = type(images).get_image_processor_dict(place, **pin)[0]
    except Exception as error:  # of any type, from the hub or the parsers
        cause = " ".join(str(error).split())[:200]
        raise ConfigError(
            f"{name}: no processor of images can be loaded from there ({cause!r}). Give a hub "
            "name, or a folder from a processor's save_pretrained."
        ) from None
    kind = saved.get("processor_class") or own.get("processor_class") or type(images).__name__
    if kind not in FAMILIES:
        raise ConfigError(f"{name}: packprep knows the rules of {_KNOWN}, and not of {kind!r}.")
    given = saved.get("chat_template") or {}
    templates = {"default": given} if isinstance(given, str) else given
    family = make_family(kind, images, saved, min_pixels, max_pixels)
    unsupported = family.unsupported()
    if unsupported:
        raise ConfigError(
            f"{name}: packprep cannot count an image's tokens with {unsupported}. Save the "
            "processor without that."
        )
    return Processor(kind, family, templates)


def make_family(
    kind: str, images: Any, saved: dict[str, Any], min_pixels: int | None, max_pixels: int | None
) -> Family:
    if min_pixels or max_pixels:
        if FAMILIES[kind] is not Qwen:
            raise ConfigError(
                f"--min-pixels and --max-pixels are Qwen's limits, and {kind} has none. Leave them "
                "out, and set the size in the processor before you save it."
            )
        most = max_pixels or max(images.size["longest_edge"], min_pixels or 0)
        least = min_pixels or min(images.size["shortest_edge"], most)
        images = copy.copy(images)
        images.size = type(images.size)(shortest_edge=least, longest_edge=most)
        if hasattr(images, "max_pixels"):  # older releases keep both forms
            images.min_pixels = least
            images.max_pixels = most
    return FAMILIES[kind](images, saved)
