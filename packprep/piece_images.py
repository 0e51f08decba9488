"""What a schedule knows of images: for each piece, their load and where to find them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import msgspec
import numpy as np

_NONE = "[]"


class Image(NamedTuple):
    """`kind` is "file", or says how the corpus file at `path` holds it: see `docs/format.md`."""

    kind: str
    path: str
    offset: int
    size: int
    checksum: int  # of the image's own bytes
    start: int  # its slots in the piece, with the marks around its tokens
    stop: int
    tokens: int


@dataclass(frozen=True, eq=False)
class PieceImages:
    counts: np.ndarray  # int32
    tokens: np.ndarray  # int32
    work: np.ndarray  # float32: the encoder's time, in the unit of the cost model
    refs: np.ndarray  # of strings, each a list of `Image` as JSON

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        refs = np.array(arrays["image_refs"].tobytes().decode().split("\n")[:-1], object)
        return cls(arrays["image_counts"], arrays["image_tokens"], arrays["image_work"], refs)

    @classmethod
    def join(cls, parts: Sequence["PieceImages"]) -> Self:
        columns = zip(*(part.columns().values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def columns(self) -> dict[str, np.ndarray]:
        """By their names in a shard."""
        return {f"image_{field.name}": getattr(self, field.name) for field in fields(self)}

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Of numbers alone. The references are lines of UTF-8."""
        lines = "".join(f"{line}\n" for line in self.refs).encode()
        return self.columns() | {"image_refs": np.frombuffer(lines, np.uint8)}

    def take(self, pieces: np.ndarray | slice) -> Self:
        return type(self)(*(column[pieces] for column in self.columns().values()))

    def with_blanks(self, places: np.ndarray) -> Self:
        """For dummy pieces that are inserted before these."""
        blanks: list[int | str] = [0, 0, 0, _NONE]
        pairs = zip(self.columns().values(), blanks, strict=True)
        return type(self)(*(np.insert(column, places, blank) for column, blank in pairs))

    def of_piece(self, piece: int) -> list[Image]:
        return msgspec.json.decode(self.refs[piece], type=list[Image])
