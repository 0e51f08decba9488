"""From a scanned corpus with bundles to the pieces that a plan holds of it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from packprep.branches import LABEL
from packprep.bundles.fitting import check_plannable, fit
from packprep.bundles.sharing import Slots, share_prefixes
from packprep.bundles.table import Table
from packprep.corpus.mapped import MappedCorpus
from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError
from packprep.ragged import bounds_of, runs
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run
from packprep.tasks.progress import progress
from packprep.tasks.workers import Workers

_TOKENS = 2**22  # at a time, which bounds the memory
_log = logging.getLogger("packprep")


def with_fitted_bundles(corpus: Corpus, config: PlanConfig, workers: Workers) -> Corpus:
    bundling = corpus.bundling
    if bundling is None:
        if config.share_prefixes:
            _log.warning("--share-prefixes had no effect, as no sample has several branches.")
        return corpus
    if config.index_only:
        raise ConfigError(
            "The corpus has bundles, which a plan must hold itself. Leave --index-only out."
        )
    values = {
        name: v for name, v in bundling.values.items() if name != LABEL or bundling.has_rejects
    }
    table = Table.of(bundling.owners(corpus.source_bounds), corpus.stored_lengths, values)
    run = Run.of(config)
    check_plannable(table, run)
    has_repeats = False
    if config.share_prefixes:
        table, has_repeats = _shared(table, corpus, workers)
    fitted = replace(fit(table, len(corpus.lengths), run), has_repeats=has_repeats)
    return replace(corpus, lengths=fitted.lengths, fitted=fitted)


def _shared(table: Table, corpus: Corpus, workers: Workers) -> tuple[Table, bool]:
    assert corpus.tokens
    source = corpus.tokens

    def tasks() -> Iterator[partial[tuple[Table, bool]]]:
        for start, stop in runs(bounds_of(table.lengths)[table.bounds], _TOKENS):
            part = table.take(np.arange(table.bounds[start], table.bounds[stop]))
            needed = source.part_for(part.rows) if workers.executor else source
            yield partial(_share, part, needed, corpus.has_row_weights)

    parts = []
    has_repeats = False
    with progress("Sharing prefixes", "branches", len(table.rows)) as advance:
        for part, repeats in workers.run(tasks()):
            parts.append(part)
            has_repeats |= repeats
            advance(len(part.rows))
    return Table.join(parts), has_repeats


def _share(table: Table, corpus: MappedCorpus, has_weights: bool) -> tuple[Table, bool]:
    offsets = np.zeros_like(table.rows)
    read = corpus.steadily(partial(corpus.read, table.rows, offsets, table.lengths), table.rows)
    weights = read.loss_mask.astype(np.float32)
    if has_weights and read.extras is not None:
        weights[:-1] *= read.extras[-1, 1:]
    return share_prefixes(table, Slots(read.input_ids, weights, corpus.kept > has_weights))
