"""A `datasets.Dataset`, read as its user sees it: after any `shuffle`, `select` or `filter`."""

import sys
from collections.abc import Iterator
from typing import Any

from packprep.corpus.records import TextRows
from packprep.corpus.tables import choose, read_tables
from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import by_role
from packprep.store.samples import RawRows

NAME = "the dataset"

_ROWS = 1024  # at a time


def is_dataset(corpus: object) -> bool:
    datasets = sys.modules.get("datasets")  # slow to import, and loaded if the caller has one
    return datasets is not None and isinstance(corpus, datasets.Dataset)


def read_dataset(dataset: Any, settings: ScanConfig) -> Iterator[RawRows | TextRows]:
    if dataset.format["type"] == "custom":
        raise CorpusError(
            f"{NAME} has a transform, so its stored rows are not the ones that it shows. "
            "Apply the transform with map() first."
        )
    names = choose(dataset.data.schema, settings, NAME)
    tables = dataset.with_format("arrow", columns=list(dict.fromkeys(names.values()))).iter(_ROWS)
    batches = (batch for table in tables for batch in table.combine_chunks().to_batches())
    return read_tables(by_role(batch, names) for batch in batches)
