"""A scanned corpus's images, with their costs, for the pieces of a schedule."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packprep.corpus.images.table import Facts, facts_of, join_tables
from packprep.costs.encoder import USUAL, EncoderCost
from packprep.costs.model import read_model
from packprep.costs.model_cost import ModelCost
from packprep.errors import ConfigError
from packprep.piece_images import Image, PieceImages
from packprep.ragged import bounds_of, ranges, row_sums
from packprep.schedule import Schedule
from packprep.settings.config import PlanConfig

_log = logging.getLogger("packprep")


@dataclass(frozen=True)
class CorpusImages:
    table: pa.Table  # its paths are relative to `root`
    root: str
    facts: Facts
    cost: EncoderCost = USUAL

    @classmethod
    def join(cls, parts: Sequence[tuple[pa.Table, int]]) -> "CorpusImages | None":
        """Each file's table comes with the id of its first sample."""
        parts = [part for part in parts if len(part[0])]
        if not parts:
            return None
        facts = [facts_of(table) for table, _ in parts]
        if len({(one.rule, one.token_id) for one in facts}) > 1:
            raise ConfigError(
                "The sources were scanned with different processors or limits on pixels. Scan all "
                "of them with the same."
            )
        table = join_tables(parts)
        ends = pc.min_max(table["path"]).as_py().values()  # all others begin as these two do
        homes = [one.home for one in facts if one.home]
        root = os.path.commonpath([*map(os.path.dirname, ends), *homes])
        paths = pc.utf8_slice_codeunits(table["path"], len(os.path.join(root, "")))
        table = table.set_column(table.schema.get_field_index("path"), "path", paths)
        return cls(table, root, facts[0])

    def with_cost(self, config: PlanConfig) -> "CorpusImages":
        """That of `--model`, or else of a model that lies beside the processor."""
        cost = config.model.encoder if isinstance(config.model, ModelCost) else None
        if cost is None:
            with suppress(ConfigError):
                cost = read_model(self.facts.processor).encoder
        if cost is None:
            _log.info("The encoder's cost is a usual one. For your model's own, pass --model.")
        return replace(self, cost=(cost or USUAL).times(config.encoder_scale or 1.0))

    def digest(self) -> str:
        """Of what decides the shards, beside the files' fingerprints and the settings."""
        digest = xxhash.xxh3_64(repr(self.cost).encode())
        for batch in self.table.select(["kind", "path", "offset", "size"]).to_batches(2**16):
            digest.update(msgspec.json.encode(batch.to_pydict()))
        return digest.hexdigest()

    def hashes(self, samples: int) -> np.ndarray:
        """For each sample, a sum of its images' checksums."""
        sums = np.zeros(samples, np.uint64)
        np.add.at(sums, self._column("sample"), self._column("checksum"))
        return sums

    def add_to(self, schedule: Schedule) -> Schedule:
        starts = schedule.sample_ids << 32 | schedule.sample_offsets
        firsts = np.searchsorted(self._keys, starts)
        counts = np.searchsorted(self._keys, starts + schedule.lengths) - firsts
        bounds = bounds_of(counts)
        own = self.table.take(ranges(firsts, counts))
        runs = own["runs"].to_numpy().astype(np.int64)
        tokens = own["tokens"].to_numpy()
        work = np.rint(runs * self.cost.of_run(tokens)).astype(np.int64)

        columns = {name: own[name].to_numpy() for name in Image._fields} | {"tokens": runs * tokens}
        for name in "start", "stop":
            columns[name] = columns[name] - np.repeat(schedule.sample_offsets, counts)
        every = list(zip(*(column.tolist() for column in columns.values()), strict=True))
        refs = [msgspec.json.encode(every[a:b]).decode() for a, b in pairwise(bounds.tolist())]
        images = PieceImages(
            counts.astype(np.int32),
            row_sums(runs * tokens, bounds).astype(np.int32),
            row_sums(work, bounds).astype(np.float32),
            np.array(refs, object),
        )
        return replace(schedule, images=images, squares=None)

    @cached_property
    def _keys(self) -> np.ndarray:
        return self._column("sample") << 32 | self._column("start")

    def _column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()
