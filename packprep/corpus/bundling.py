"""How a corpus's rows form bundles. The scan stores each branch as it would a sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from packprep.branches import LABEL
from packprep.ragged import bounds_of

RowValues = dict[str, list[float]]  # by name, one for each of a row's branches
Key = tuple[int, int]  # a hash of a row's value for --bundle-by
NO_KEY = 0, 0


@dataclass(frozen=True)
class Bundling:
    counts: np.ndarray  # by row: its branches. A bad or empty row has only empty ones
    values: dict[str, np.ndarray] = field(default_factory=dict)  # by branch; NaN where unknown
    keys: np.ndarray | None = None  # by row, two uint64s

    @classmethod
    def flat(cls, rows: int) -> Self:
        return cls(np.ones(rows, np.int32))

    @classmethod
    def of_rows(cls, counts: list[int], values: list[RowValues], keys: list[Key]) -> Self:
        columns = {}
        for name in sorted({name for row in values for name in row}):
            rows = (row.get(name, [np.nan] * n) for row, n in zip(values, counts, strict=True))
            columns[name] = np.array([value for row in rows for value in row], np.float32)
        has_keys = any(key != NO_KEY for key in keys)
        return cls(np.array(counts, np.int32), columns, np.array(keys, "<u8") if has_keys else None)

    @classmethod
    def join(cls, parts: Sequence["Bundling | int"]) -> "Bundling | None":
        """A number stands for so many flat rows."""
        if all(isinstance(part, int) for part in parts):
            return None
        whole = [cls.flat(part) if isinstance(part, int) else part for part in parts]
        names = sorted({name for part in whole for name in part.values})
        values = {name: np.concatenate([part._column(name) for part in whole]) for name in names}
        keys = None
        if any(part.keys is not None for part in whole):
            keys = np.concatenate([part._all_keys() for part in whole])
        return cls(np.concatenate([part.counts for part in whole]), values, keys)

    @property
    def is_needed(self) -> bool:
        """Rows that stand alone, none of them an answer to avoid, are flat samples."""
        return bool(self.keys is not None or self.counts.max(initial=1) > 1 or self.has_rejects)

    @property
    def has_rejects(self) -> bool:
        return LABEL in self.values and bool((self.values[LABEL] == 0).any())

    def with_empty_rows(self, places: np.ndarray) -> Self:
        """Inserted before these rows."""
        before = bounds_of(self.counts)[places]
        return replace(
            self,
            counts=np.insert(self.counts, places, 1),
            values={name: np.insert(v, before, np.nan) for name, v in self.values.items()},
            keys=None if self.keys is None else np.insert(self.keys, places, 0, axis=0),
        )

    def owners(self, source_bounds: np.ndarray) -> np.ndarray:
        """Each branch's sample: its row, or the first row of the same source with the same key."""
        rows = np.arange(len(self.counts))
        if self.keys is not None:
            keyed = np.flatnonzero(self.keys.any(axis=1))
            sources = np.searchsorted(source_bounds, keyed, side="right").astype(np.uint64)
            table = np.column_stack([self.keys[keyed], sources])
            order = np.lexsort(table.T)
            opens = np.append(True, (table[order[1:]] != table[order[:-1]]).any(axis=1))
            rows[keyed[order]] = keyed[order[opens]][np.cumsum(opens) - 1]
        return np.repeat(rows, self.counts)

    def _column(self, name: str) -> np.ndarray:
        if name in self.values:
            return self.values[name]
        return np.full(self.counts.sum(), np.nan, np.float32)

    def _all_keys(self) -> np.ndarray:
        return np.zeros((len(self.counts), 2), "<u8") if self.keys is None else self.keys
