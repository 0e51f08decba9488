"""How often each sample was trained before a plan, and which samples are held out.

A plan stores its history, so that continuing it needs none of the plans before it. The history
numbers the plan's own files first, and then the files that only earlier plans had.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from packprep.corpus.reading import CorpusFile
from packprep.plan.manifest import damaged
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of
from packprep.storage.files import read_whole
from packprep.storage.names import history_name


class Remnants(NamedTuple):
    """The tokens that are still to be trained of split samples that were begun."""

    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Remnants"] = ()) -> Self:
        empty = np.zeros(0, np.int64)
        return cls(*(np.concatenate([empty, *(part[n] for part in parts)]) for n in range(3)))

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(column[chosen] for column in self))


@dataclass(frozen=True, kw_only=True)
class History:
    keys: list[str]  # of the files, from `keys_of`
    bounds: np.ndarray  # of the files' samples
    uses: np.ndarray  # by sample. One that was begun counts.
    remnants: Remnants  # that the plan does not hold
    planned_remnants: Remnants
    held: np.ndarray  # the hashes of the samples that are held out

    @classmethod
    def empty(cls, files: Sequence[CorpusFile]) -> Self:
        bounds = bounds_of(np.array([file.samples for file in files]))
        return cls(
            keys=keys_of(files),
            bounds=bounds,
            uses=np.zeros(bounds[-1], np.uint8),
            remnants=Remnants.join(),
            planned_remnants=Remnants.join(),
            held=np.zeros(0, np.uint64),
        )

    def starts(self) -> dict[str, int]:
        """By a file's key, the id of its first sample."""
        return dict(zip(self.keys, self.bounds[:-1].tolist(), strict=True))

    def renumbered(self, files: Sequence[CorpusFile]) -> Self:
        """For the next plan, which has these files. It has no planned remnants yet."""
        sizes = dict(zip(keys_of(files), (file.samples for file in files), strict=True))
        sizes |= zip(self.keys, np.diff(self.bounds).tolist(), strict=True)
        bounds = bounds_of(np.array(list(sizes.values())))
        moved = replace(self, keys=list(sizes), bounds=bounds)
        starts = moved.starts()
        shifts = np.array([starts[key] for key in self.keys]) - self.bounds[:-1]
        ids = self.remnants.ids
        ids = ids + shifts[np.searchsorted(self.bounds, ids, side="right") - 1]
        remnants = self.remnants._replace(ids=ids).take(np.argsort(ids, kind="stable"))
        return replace(moved, uses=moved.adopt(self.uses, self), remnants=remnants)

    def adopt(self, values: np.ndarray, other: "History") -> np.ndarray:
        """Values by sample in the other's numbering, in this one's. New files get zeros."""
        if self.keys == other.keys:
            return values
        starts = self.starts()
        result = np.zeros(self.bounds[-1], values.dtype)
        for key, part in zip(other.keys, np.split(values, other.bounds[1:-1]), strict=True):
            result[starts[key] : starts[key] + len(part)] = part
        return result

    def encode(self) -> bytes:
        """An Arrow file of one row, with a list in each column."""
        columns: dict[str, Any] = {
            "keys": self.keys,
            "bounds": self.bounds,
            "uses": self.uses,
            "held": self.held,
        }
        for name in "remnants", "planned_remnants":
            columns |= {f"{name}_{part}": v for part, v in getattr(self, name)._asdict().items()}
        lists = {
            name: pa.LargeListArray.from_arrays([0, len(values)], pa.array(values))
            for name, values in columns.items()
        }
        batch = pa.record_batch(lists)
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    @classmethod
    def of(cls, plan: Plan) -> Self:
        manifest = plan.manifest
        if manifest.stage is None or manifest.stage.history is None:
            return cls.empty(manifest.files)
        path = plan.folder / history_name(manifest.plan_id)
        try:
            data = read_whole(path)
        except FileNotFoundError:
            raise damaged(path, "this file is missing") from None
        if checksum_of(data) != manifest.stage.history:
            raise damaged(path, "its checksum does not match")
        batch = pa.ipc.open_file(data).get_batch(0)

        def column(name: str) -> np.ndarray:
            return batch[name].values.to_numpy()

        def remnants(name: str) -> Remnants:
            return Remnants(*(column(f"{name}_{part}") for part in Remnants._fields))

        return cls(
            keys=batch["keys"].values.to_pylist(),
            bounds=column("bounds"),
            uses=column("uses"),
            remnants=remnants("remnants"),
            planned_remnants=remnants("planned_remnants"),
            held=column("held"),
        )


def keys_of(files: Sequence[CorpusFile]) -> list[str]:
    """A file is known by its content. Copies of one file are told apart by their order."""
    seen: Counter[str] = Counter()
    keys = []
    for file in files:
        keys.append(f"{file.fingerprint}-{seen[file.fingerprint]}")
        seen[file.fingerprint] += 1
    return keys


def checksum_of(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)
