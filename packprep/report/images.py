"""The figures of a plan with images: each of its two costs, and the mix of its steps."""

from dataclasses import dataclass

import numpy as np

from packprep.ragged import bounds_of, row_sums
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule, step_bounds
from packprep.simulation.simulator import Timing

_MOST_PIECES = 2**22  # whose steps measure the drift. Steps are in random order, so the first do
_SHUFFLED = 2**22  # pieces in all, but in at most
_SHUFFLES = 64


@dataclass(frozen=True, kw_only=True)
class ImageStats:
    encoder_share: float  # of the work
    encoder_balance: float  # the mean rank's work, as a share of the slowest's
    model_balance: float
    drift: float  # of the share of image tokens in a step, as a multiple of a plain shuffle's
    peak_images_per_pack: int


class ImageTally:
    def __init__(self, waits_each_wave: bool) -> None:
        self._waits_each_wave = waits_each_wave
        self._mean = np.zeros(2)  # for the encoder, and for the rest of the model
        self._slowest = np.zeros(2)
        self._peak = 0
        self._kept: list[tuple[np.ndarray, ...]] = []
        self._pieces = 0

    def add(self, part: Schedule, timing: Timing) -> None:
        assert part.images
        encoder = row_sums(part.images.work, part.bounds).reshape(timing.busy.shape)
        costs = np.stack([encoder, timing.busy - encoder], axis=2)
        if not self._waits_each_wave:
            costs = np.add.reduceat(costs, timing.wave_bounds[:-1])
        self._mean += costs.mean(axis=1).sum(axis=0)
        self._slowest += costs.max(axis=1).sum(axis=0)
        self._peak = max(self._peak, int(row_sums(part.images.counts, part.bounds).max()))
        if self._pieces < _MOST_PIECES:
            sizes = np.diff(part.bounds[step_bounds(part)])
            self._kept.append((part.lengths.copy(), part.images.tokens.copy(), sizes))
            self._pieces += len(part.lengths)

    def result(self) -> ImageStats:
        encoder, model = ((self._mean + 1) / (self._slowest + 1)).tolist()
        return ImageStats(
            encoder_share=float(self._mean[0] / self._mean.sum()),
            encoder_balance=encoder,
            model_balance=model,
            drift=_drift(*map(np.concatenate, zip(*self._kept, strict=True))),
            peak_images_per_pack=self._peak,
        )


def _drift(lengths: np.ndarray, image_tokens: np.ndarray, sizes: np.ndarray) -> float:
    surplus = image_tokens - lengths * (image_tokens.sum(dtype=float) / lengths.sum(dtype=float))

    def error(order: np.ndarray, bounds: np.ndarray) -> float:
        return float(np.abs(np.diff(np.append(0, np.cumsum(surplus[order]))[bounds])).mean())

    ends = bounds_of(row_sums(lengths, bounds_of(sizes)))
    bits = stream(0, Purpose.MEASURE)
    plain = []
    for _ in range(min(max(_SHUFFLED // len(lengths), 1), _SHUFFLES)):
        order = permutation(len(lengths), bits)
        plain.append(error(order, np.searchsorted(np.cumsum(lengths[order]), ends, side="right")))
    return (error(np.arange(len(lengths)), bounds_of(sizes)) + 1) / (float(np.mean(plain)) + 1)
