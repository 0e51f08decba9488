"""Make a Hugging Face model ready for packs with images, and fetch a trainer's steps ahead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from packprep.corpus.images.families import FAMILIES, Gemma
from packprep.errors import ConfigError
from packprep.plan.manifest import WithImages
from packprep.runtime.hf.attention import NAME
from packprep.runtime.replay.guard import HAS_BLOCKS

_OF_THE_PACK = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


def ready_for_images(model: Any, images: WithImages) -> None:
    """`model` is the one under any wrapper."""
    token_id = getattr(getattr(model, "config", None), "image_token_id", None)
    if token_id != images.token_id:
        has = "takes no images" if token_id is None else f"has {token_id}"
        raise ConfigError(
            f"The plan's image token is {images.token_id}, and the model {has}. Load the model "
            "that goes with the plan's processor, with AutoModelForImageTextToText."
        )
    if FAMILIES.get(images.kind) is Gemma and model.config._attn_implementation != NAME:
        raise ConfigError(HAS_BLOCKS)
    for name, part in model.named_modules():
        if name.endswith("visual") and _without_pack not in part._forward_pre_hooks.values():
            part.register_forward_pre_hook(_without_pack, with_kwargs=True)


def _without_pack(encoder: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Qwen's encoder gets the pack's bounds, and would give FlashAttention them beside its own."""
    return arguments, {name: value for name, value in keywords.items() if name not in _OF_THE_PACK}


class OneAhead:
    """Loads step `index + 1` on a thread while step `index` trains."""

    def __init__(self, load: Callable[[int], Any], end: int) -> None:
        self._load = load
        self._end = end
        self._pool = ThreadPoolExecutor(1)
        self._next: dict[int, Future[Any]] = {}

    def __call__(self, index: int) -> Any:
        step = self._next.pop(index).result() if index in self._next else self._load(index)
        following = range(index + 1, self._end)[:1]
        self._next = {number: self._pool.submit(self._load, number) for number in following}
        return step
