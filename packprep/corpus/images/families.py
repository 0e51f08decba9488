"""For each kind of processor: the tokens of an image of some size, and what its model takes.

A new kind is one class here, and one line in `FAMILIES`.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from packprep.corpus.samples import BLOCKS
from packprep.ragged import bounds_of

STAND_IN = 56  # pixels on each side of the image for a pack that has none
_LONGEST_EDGE = 4096  # to which Idefics 3 limits any image


class Expansion(NamedTuple):
    text: str  # in place of the mark. Each run of image tokens is written as one
    runs: int  # each is one pass of the encoder
    tokens: int  # in each run


class Family:
    """`images` is the image processor, and `saved` the settings of the processor around it."""

    token = "<image>"  # whose slots get the encoder's outputs
    mark = "<image>"  # what a chat template writes for an image, and a processor replaces
    opener = ""  # the tokens around an image's, if there are any
    closer = ""
    arrays: tuple[str, ...] = ("pixel_values",)  # of the image processor, that the model takes
    axis = 0  # along which those of several images are joined
    options: ClassVar[dict[str, Any]] = {}  # that the processor gives the image processor
    cheapest: ClassVar[dict[str, Any]] = {}  # more of those, for a stand-in

    def __init__(self, images: Any, saved: Mapping[str, Any]) -> None:
        self.images = images
        self.saved = saved

    @property
    def written(self) -> str:
        """An image in a text that no template renders."""
        return self.mark

    def unsupported(self) -> str | None:
        """A setting under which `expand` would be wrong."""
        return None if self.images.do_resize else "do_resize=False"

    def expand(self, width: int, height: int) -> Expansion:
        raise NotImplementedError

    def stand_in_tokens(self) -> int:
        return self.expand(STAND_IN, STAND_IN).tokens

    def tokens_in(self, arrays: Mapping[str, Any], stand_in_tokens: int) -> int:
        """Of one processed image."""
        return int(arrays["pixel_values"].shape[self.axis]) * stand_in_tokens

    def more_inputs(
        self, is_image: np.ndarray, positions: np.ndarray, arrays: Mapping[str, Any]
    ) -> dict[str, Any]:
        """For a pack with these slots, beside the image processor's `arrays`."""
        return {}


class Qwen(Family):
    """Qwen2-VL and its successors."""

    token = mark = "<|image_pad|>"
    opener = "<|vision_start|>"
    closer = "<|vision_end|>"
    arrays = "pixel_values", "image_grid_thw"

    @property
    def written(self) -> str:
        return self.opener + self.mark + self.closer

    def expand(self, width: int, height: int) -> Expansion:
        patches = self.images.get_number_of_image_patches(height, width, {})
        return Expansion(self.token, 1, patches // self.images.merge_size**2)

    def tokens_in(self, arrays: Mapping[str, Any], stand_in_tokens: int) -> int:
        return int(len(arrays["pixel_values"]) // self.images.merge_size**2)

    def more_inputs(
        self, is_image: np.ndarray, positions: np.ndarray, arrays: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The first row of positions is the plain one. The others are time, row and column.

        An image's tokens all start from its first one's position, and what follows it goes on from
        the end of its longer side.
        """
        axes = np.tile(positions, (4, 1))
        grids = np.asarray(arrays["image_grid_thw"])[:, 1:] // self.images.merge_size
        firsts = np.flatnonzero(is_image)[bounds_of(grids.prod(axis=1))[:-1]]
        ends = np.append(np.flatnonzero(positions == 0), len(positions))
        for first, (rows, columns) in zip(firsts.tolist(), grids.tolist(), strict=True):
            stop = first + rows * columns
            axes[1:, first:stop] = axes[1, first] + np.indices((1, rows, columns)).reshape(3, -1)
            piece_end = ends[np.searchsorted(ends, first, side="right")]
            axes[1:, stop:piece_end] -= rows * columns - max(rows, columns)
        return {"position_ids": axes[:, None]}


class Idefics(Family):
    """Idefics 3 and SmolVLM, which cut an image into tiles and add a small copy of the whole."""

    opener = closer = "<fake_token_around_image>"
    arrays = "pixel_values", "pixel_attention_mask"
    axis = 1
    cheapest: ClassVar[dict[str, Any]] = {"do_image_splitting": False}

    def unsupported(self) -> str | None:
        return super().unsupported() or (None if self._size("size") else "a fixed size")

    def expand(self, width: int, height: int) -> Expansion:
        rows, columns = self._tiles(width, height)
        tokens = self.saved.get("image_seq_len", 169)
        whole = f"{self.opener}<global-img>{self.token}{self.closer}"
        if rows * columns == 1:
            return Expansion(whole, 1, tokens)
        text = ""
        for row in range(1, rows + 1):
            tags = [f"<row_{row}_col_{n}>" for n in range(1, columns + 1)]
            text += "".join(self.opener + tag + self.token for tag in tags) + "\n"
        return Expansion(f"{text}\n{whole}", rows * columns + 1, tokens)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """As the image processor resizes. Its own method for counting rounds in another way."""
        if not self.images.do_image_splitting:
            return 1, 1

        def with_long_side(side: int) -> tuple[int, int]:
            ratio = width / height
            return (side, int(side / ratio)) if width >= height else (int(side * ratio), side)

        is_wide = width >= height
        width, height = with_long_side(self._size("size"))
        width = max(width + (0 if is_wide else width % 2), 1)
        height = max(height + (height % 2 if is_wide else 0), 1)
        if max(width, height) > _LONGEST_EDGE:
            width, height = (max(side, 1) for side in with_long_side(_LONGEST_EDGE))
        tile = self._size("max_image_size")
        width, height = with_long_side(math.ceil(max(width, height) / tile) * tile)
        return math.ceil(height / tile), math.ceil(width / tile)

    def _size(self, name: str) -> int:
        return int(getattr(self.images, name).get("longest_edge") or 0)


class Gemma(Family):
    """Gemma 3, in which an image's tokens all see each other."""

    token = "<image_soft_token>"
    mark = opener = "<start_of_image>"
    closer = "<end_of_image>"
    options: ClassVar[dict[str, Any]] = {"do_convert_rgb": True}

    def unsupported(self) -> str | None:
        asks = self.images.do_pan_and_scan or self.saved.get("images_kwargs", {}).get(
            "do_pan_and_scan"
        )
        return "do_pan_and_scan=True" if asks else super().unsupported()

    def expand(self, width: int, height: int) -> Expansion:
        text = f"\n\n{self.opener}{self.token}{self.closer}\n\n"
        return Expansion(text, 1, self.saved.get("image_seq_length", 256))

    def more_inputs(
        self, is_image: np.ndarray, positions: np.ndarray, arrays: Mapping[str, Any]
    ) -> dict[str, Any]:
        pieces = np.split(is_image, np.flatnonzero(positions == 0)[1:])
        edges = (np.flatnonzero(np.diff(own, prepend=False, append=False)) for own in pieces)
        blocks = [own.reshape(-1, 2).tolist() for own in edges]
        return {"token_type_ids": is_image.astype(np.int64)[None], BLOCKS: blocks}


class Llava(Family):
    """LLaVA 1.5, with CLIP's square crop."""

    def unsupported(self) -> str | None:
        if not self.images.do_center_crop:
            return "do_center_crop=False"
        return None if self.saved.get("patch_size") else "no patch_size"

    def expand(self, width: int, height: int) -> Expansion:
        crop = self.images.crop_size
        patch = self.saved["patch_size"]
        tokens = (crop["height"] // patch) * (crop["width"] // patch)
        tokens += self.saved.get("num_additional_image_tokens", 0)
        drops_first = self.saved.get("vision_feature_select_strategy") == "default"
        return Expansion(self.token, 1, tokens - drops_first)


# By the name of the processor's class. Many other models borrow one of these image processors, and
# write other tokens.
FAMILIES: dict[str, type[Family]] = {
    "Qwen2VLProcessor": Qwen,
    "Qwen2_5_VLProcessor": Qwen,
    "Qwen3VLProcessor": Qwen,
    "Idefics3Processor": Idefics,
    "SmolVLMProcessor": Idefics,
    "Gemma3Processor": Gemma,
    "LlavaProcessor": Llava,
}
