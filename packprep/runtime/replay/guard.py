"""For a batch that stock attention would run wrongly, with no error."""

from typing import Any, NoReturn

from packprep.errors import ConfigError
from packprep.runtime.replay.tree import TREES_REFUSED

HAS_TREES = (
    f"This batch holds trees, and the model's attention {TREES_REFUSED}. Call "
    "packprep.runtime.use_packed_attention(model), or plan without --share-prefixes."
)
HAS_BLOCKS = (
    "In a pack, Gemma 3's stock attention gives every sample the first one's places of images. "
    "Load the model with sdpa, and call packprep.runtime.use_packed_attention(model)."
)


class Guard:
    """It stands in for `attention_mask`, and stops any model that has not been made ready."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(self._message)

    ndim = shape = property(_refuse)
    dim = size = sum = view = long = __len__ = __getitem__ = _refuse
