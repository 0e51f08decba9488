"""The sizes of a pack's pieces, for layers that run them one at a time."""

from itertools import pairwise

import torch

_KEPT = "_packprep_sizes"  # on the tensor of running sums, with the version that they are of


@torch.compiler.disable
def piece_sizes(cu_seqlens: torch.Tensor) -> list[int]:
    """Reading them waits for the device. So it happens once for a batch, and not in each layer."""
    version = None if cu_seqlens.is_inference() else cu_seqlens._version
    kept_version, sizes = getattr(cu_seqlens, _KEPT, (None, []))
    if version is None or version != kept_version:
        sizes = [stop - start for start, stop in pairwise(cu_seqlens.tolist()) if stop > start]
        setattr(cu_seqlens, _KEPT, (version, sizes))
    return sizes
