"""A tokenized text, whichever engine made it."""

from typing import NamedTuple

import numpy as np

from packprep.corpus.text.marks import Span


class Encoding(NamedTuple):
    ids: np.ndarray  # int32
    # For each span that was asked for, the tokens that hold any of its characters.
    places: dict[Span, slice]
