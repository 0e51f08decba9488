"""The cost model. One unit of time is one token's work outside attention."""

import numpy as np

from packprep.costs.model_cost import Costs, Windows
from packprep.schedule import Schedule


def attention(lengths: np.ndarray, windows: Windows = ()) -> np.ndarray:
    """Each length squared, less what sliding windows cut off. Whole numbers, for exact sums."""
    lengths = lengths.astype(np.int64, copy=False)
    squares = lengths * lengths
    for window, share in windows:
        squares -= np.rint(share * np.square(np.maximum(lengths - window, 0))).astype(np.int64)
    return squares


def attention_after(shared: np.ndarray, lengths: np.ndarray, windows: Windows) -> np.ndarray:
    """Of pieces that also attend to so many slots before them."""
    if not shared.any():
        return attention(lengths, windows)
    return attention(shared + lengths, windows) - attention(shared, windows)


def attention_in(schedule: Schedule, windows: Windows, padded: bool = True) -> np.ndarray:
    """Of each piece, also where that is a bundle or a branch of one."""
    lengths = schedule.padded_lengths if padded else schedule.lengths
    if schedule.branches:
        return attention_after(schedule.branches.shared, lengths, windows)
    return attention(lengths, windows) if schedule.squares is None else schedule.squares


def piece_costs(lengths: np.ndarray, costs: Costs, squares: np.ndarray | None = None) -> np.ndarray:
    """`squares` is their attention, where the lengths alone do not give it."""
    squares = attention(lengths, costs.windows) if squares is None else squares
    return lengths + squares / costs.crossover


def useful_costs(schedule: Schedule, costs: Costs) -> np.ndarray:
    """Of each piece's real tokens, and of its images."""
    own = piece_costs(schedule.lengths, costs, attention_in(schedule, costs.windows, padded=False))
    return own + schedule.images.work if schedule.images else own


def pack_times(
    tokens: np.ndarray, squares: np.ndarray, cp_size: np.ndarray | int, costs: Costs
) -> np.ndarray:
    """Each pack's time, from the sum of its padded lengths and the sum of their `attention`.

    The ranks of a CP group share the work, and pay for the exchange that attention does not hide.
    """
    overlapped = np.maximum(squares / costs.crossover, costs.cp_exchange * (cp_size - 1) * tokens)
    return costs.launch_cost + (tokens + overlapped) / cp_size


def output_times(tokens: np.ndarray, cp_size: np.ndarray | int, costs: Costs) -> np.ndarray:
    """The part of each pack's time that is in the output layer."""
    return costs.output_share * tokens / cp_size
