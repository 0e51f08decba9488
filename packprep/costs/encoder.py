"""What a vision encoder costs, from the counts of multiply-adds in a model's `vision_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EncoderCost:
    """Of one pass, which gives a run of image tokens. The unit is a token's work in the rest."""

    fixed: float
    per_token: float
    per_square: float

    def of_run(self, tokens: Any) -> Any:
        """Of an array. Naming its type would load numpy for `--help`."""
        return self.fixed + tokens * (self.per_token + tokens * self.per_square)

    def times(self, factor: float) -> "EncoderCost":
        return EncoderCost(self.fixed * factor, self.per_token * factor, self.per_square * factor)


USUAL = EncoderCost(0.0, 0.36, 0.0)  # about that of Qwen2.5-VL-7B


def count_encoder(vision: Any, token_work: float) -> EncoderCost | None:
    """None for a config that has no usable sizes. Those that it leaves out are of a ViT-Base."""
    if not isinstance(vision, Mapping):
        return None
    try:
        width = vision.get("embed_dim") or vision.get("hidden_size", 768)
        layers = vision.get("depth") or vision.get("num_hidden_layers", 12)
        inner = vision.get("intermediate_size") or width * vision.get("mlp_ratio", 4)
        whole_layers = len(vision.get("fullatt_block_indexes") or range(layers))
        is_gated = vision.get("hidden_act") == "silu"
        per_patch = layers * width * (4 * width + (2 + is_gated) * inner)
        if whole_layers < layers:
            window = (vision.get("window_size", 112) // vision.get("patch_size", 14)) ** 2
            per_patch += (layers - whole_layers) * 2 * width * window
        per_pair = whole_layers * 2 * width
        if "spatial_merge_size" in vision or "depth" in vision:  # it takes images of any size
            patches = vision.get("spatial_merge_size", 2) ** 2
            cost = EncoderCost(0, patches * per_patch, patches**2 * per_pair)
        else:
            patches = (vision.get("image_size", 224) // vision.get("patch_size", 16)) ** 2
            cost = EncoderCost(patches * (per_patch + patches * per_pair), 0, 0)
        cost = cost.times(1 / token_work)
        is_usable = all(0 <= part < 1e12 for part in (cost.fixed, cost.per_token, cost.per_square))
        return cost if is_usable else None
    except (TypeError, ArithmeticError):
        return None
