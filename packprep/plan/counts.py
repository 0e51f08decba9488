"""What a plan must hold, worked out from the corpus alone, so that `verify` checks the planner."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, starmap

import numpy as np

from packprep.corpus.mapped import MappedCorpus
from packprep.plan.checksums import coverage
from packprep.plan.manifest import Source
from packprep.ragged import bounds_of, row_sums, runs
from packprep.settings.config import PlanConfig
from packprep.tasks.workers import Workers

_SAMPLES = 2**20  # at a time, which bounds the memory
_TOKENS = 2**24  # likewise
_CACHED = 2**14  # samples, whose temporary arrays stay in the processor's cache


def account(
    lengths: np.ndarray,
    kept: np.ndarray,
    uses: np.ndarray | None,
    source_bounds: np.ndarray,
    config: PlanConfig,
    epochs: int,
) -> list[Counter[str]]:
    """Sums by source. In an epoch, `kept[i]` tokens of sample i are planned `uses[i]` times."""
    sums: list[Counter[str]] = []
    for first, last in pairwise(source_bounds.tolist()):
        sums.append(Counter(samples_read=last - first))
        for start in range(first, last, _CACHED):
            run = slice(start, min(start + _CACHED, last))
            read = lengths[run].astype(np.int64)
            planned = kept[run].astype(np.int64)
            times = np.ones(len(read), np.int64) if uses is None else uses[run].astype(np.int64)
            sums[-1].update(
                tokens_read=int(read.sum()),
                samples=int(times[planned > 0].sum()) * epochs,
                tokens=int(times @ planned) * epochs,
                usable_samples=int(np.count_nonzero(planned)),
                empty_samples=int(np.count_nonzero(read == 0)),
                overlong=int(np.count_nonzero(read > config.longest_piece)),
                lost_tokens=int(read.sum() - planned.sum()),
                coverage=coverage(np.arange(run.start, run.stop), 0, planned, times),
            )
    return sums


def add_pieces(
    by_source: list[Counter[str]],
    source_bounds: np.ndarray,
    ids: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> None:
    """Those that are planned beside the whole samples. Their ids rise."""
    spans = starmap(slice, pairwise(np.searchsorted(ids, source_bounds).tolist()))
    for sums, span in zip(by_source, spans, strict=True):
        sums.update(
            samples=int(np.count_nonzero(starts[span] == 0)),
            tokens=int((stops[span] - starts[span]).sum()),
            coverage=coverage(ids[span], starts[span], stops[span]),
        )


def as_source(name: str, sums: Counter[str]) -> Source:
    return Source(
        name=name,
        samples=sums["samples_read"],
        usable_samples=sums["usable_samples"],
        tokens=sums["tokens_read"],
        planned_samples=sums["samples"],
        planned_tokens=sums["tokens"],
    )


def lost_targets(
    lengths: np.ndarray, kept: np.ndarray, tokens: MappedCorpus | None, workers: Workers
) -> int:
    """The targets in the slots that `--overlong` drops or cuts off."""
    ids = np.flatnonzero(lengths != kept)
    offsets = kept[ids].astype(np.int64)
    sizes = lengths[ids] - offsets
    if tokens is None:
        return int(sizes.sum()) - len(ids)

    def tasks() -> Iterator[partial[int]]:
        for run in starmap(slice, runs(bounds_of(sizes), _TOKENS)):
            corpus = tokens.part_for(ids[run]) if workers.executor else tokens
            yield partial(_targets, corpus, ids[run], offsets[run], sizes[run])

    return sum(workers.run(tasks()))


def _targets(corpus: MappedCorpus, ids: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> int:
    def count() -> int:
        return int(np.count_nonzero(corpus.read(ids, offsets, sizes).loss_mask))

    return corpus.steadily(count, ids)


def count_cut_bare(lengths: np.ndarray, kept: np.ndarray, tokens: MappedCorpus) -> int:
    """The truncated samples that had a target, but have none in the part that is kept."""
    ids = np.flatnonzero((kept > 0) & (kept < lengths))
    sizes = kept[ids].astype(np.int64)
    ids = ids[~_has_target(tokens, ids, np.zeros_like(sizes), sizes)]
    offsets = kept[ids].astype(np.int64)
    return int(np.count_nonzero(_has_target(tokens, ids, offsets, lengths[ids] - offsets)))


def _has_target(
    tokens: MappedCorpus, ids: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    found = np.zeros(len(ids), bool)
    for run in starmap(slice, runs(bounds_of(sizes), _TOKENS)):
        mask = tokens.read(ids[run], offsets[run], sizes[run]).loss_mask
        found[run] = row_sums(mask, bounds_of(sizes[run])) > 0
    return found
