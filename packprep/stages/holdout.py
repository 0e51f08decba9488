"""Choose the samples to hold out, by a hash of their tokens."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path

import numpy as np

from packprep.corpus.mapped import MappedCorpus
from packprep.corpus.scan.whole import Corpus
from packprep.plan.checksums import hash_rows
from packprep.plan.manifest import Link
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of, runs
from packprep.stages.chain import earlier_plans
from packprep.stages.history import History, keys_of
from packprep.tasks.progress import progress
from packprep.tasks.workers import Workers

_SAMPLES = 2**20  # at a time, which bounds the memory
_TOKENS = 2**24  # likewise
_log = logging.getLogger("packprep")


def content_hashes(corpus: Corpus, workers: Workers, most_tokens: int | None = None) -> np.ndarray:
    """Of each sample's tokens, or of its first ones. Masks do not count. An empty sample has 0."""
    tokens = corpus.tokens
    assert tokens is not None
    lengths = corpus.stored_lengths

    def tasks() -> Iterator[partial[tuple[np.ndarray, np.ndarray]]]:
        for start in range(0, len(lengths), _SAMPLES):
            ids = start + np.flatnonzero(lengths[start : start + _SAMPLES])
            sizes = lengths[ids].astype(np.int64).clip(0, most_tokens)
            for run in starmap(slice, runs(bounds_of(sizes), _TOKENS)):
                part = tokens.part_for(ids[run]) if workers.executor else tokens
                yield partial(_hash_samples, part, ids[run], sizes[run])

    hashes = np.zeros(len(lengths), np.uint64)
    with progress("Hashing", "samples", len(hashes)) as advance:
        for ids, found in workers.run(tasks()):
            hashes[ids] = found
            advance(len(ids))
    if corpus.images:  # many samples have the same text
        hashes += corpus.images.hashes(len(hashes))
    if corpus.bundling is None:
        return hashes
    sums = np.zeros(len(corpus.lengths), np.uint64)  # of a bundle's branches, in any order
    np.add.at(sums, corpus.bundling.owners(corpus.source_bounds), hashes)
    return sums


def _hash_samples(
    corpus: MappedCorpus, ids: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    read = corpus.steadily(partial(corpus.read, ids, np.zeros_like(sizes), sizes), ids)
    return ids, _hash_pieces(read.input_ids, sizes)


def _hash_pieces(tokens: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    seeds = np.zeros(len(sizes), np.uint64)
    return hash_rows(tokens.astype("<i4", copy=False), bounds_of(sizes), seeds)


def are_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would sort the corpus's hashes and need several times their memory."""
    if not len(others):
        return np.zeros(len(hashes), bool)
    others = np.sort(others)
    parts = np.array_split(hashes, len(hashes) // _SAMPLES + 1)
    return np.concatenate([others.take(others.searchsorted(p), mode="clip") == p for p in parts])


def choose(
    corpus: Corpus, hashes: np.ndarray, held: np.ndarray, was_trained: np.ndarray, wanted: float
) -> np.ndarray:
    """The hashes to hold out: those `held` already, and more until each source has its share.

    A source gives the samples with the lowest hashes, of those that have two tokens or more.
    """
    is_held = are_among(hashes, held)
    can_give = (corpus.lengths > 1) & ~is_held & ~was_trained
    spans = list(starmap(slice, pairwise(corpus.source_bounds.tolist())))
    sizes = np.array([np.count_nonzero(corpus.lengths[span]) for span in spans])
    chosen = [held]
    for name, span, quota in zip(corpus.prepared.names, spans, _quotas(sizes, wanted), strict=True):
        missing = quota - int(np.count_nonzero(is_held[span]))
        candidates = hashes[span][can_give[span]]
        if missing > len(candidates):
            _log.warning(
                f"{name}: --holdout asks for {quota:,} of its samples, and gets only "
                f"{quota - missing + len(candidates):,}. The others are trained on or too short."
            )
        count = min(missing, len(candidates))
        if count > 0:
            candidates.partition(count - 1)
            chosen.append(candidates[:count])
    return np.unique(np.concatenate(chosen))


def _quotas(sizes: np.ndarray, wanted: float) -> list[int]:
    """In proportion to the sources' sizes, and at least one of each that has any sample."""
    total = int(sizes.sum())
    count = int(wanted) if wanted >= 1 else round(wanted * total)
    quotas = np.maximum([count * size // total for size in sizes.tolist()], sizes > 0)
    furthest_below = np.argsort(quotas - count * sizes / total, kind="stable")
    quotas[furthest_below[: max(count - quotas.sum(), 0)]] += 1
    return quotas.tolist()


def trained_copies(
    corpus: Corpus,
    hashes: np.ndarray,
    history: History,
    chain: Sequence[Link],
    near: Path,
    workers: Workers,
) -> np.ndarray:
    """Whether each sample, or a copy of it, has been trained."""
    own_uses = history.uses[: len(hashes)]
    was_trained = are_among(hashes, hashes[own_uses > 0])
    if not history.uses[len(hashes) :].any():
        return was_trained
    # Some trained files have left the corpus, and only the earlier plans have their tokens.
    gone = set(history.keys[len(corpus.files) :])
    for link, plan in earlier_plans(chain, near):
        if plan and gone.isdisjoint(keys_of(plan.manifest.files)):
            continue
        is_text = plan and plan.manifest.stores_tokens and not plan.manifest.images
        if plan is None or not is_text or plan.manifest.bundles:
            _log.warning(
                f"{link.path}: this earlier plan is gone, has no tokens, or has bundles or images. "
                "If this corpus has copies of samples from files that only it had, --holdout may "
                "choose them."
            )
            continue
        longest = plan.manifest.settings.longest_piece
        is_cut = corpus.lengths.max() > longest
        beginnings = content_hashes(corpus, workers, longest) if is_cut else hashes
        was_trained |= are_among(beginnings, _first_pieces(plan, gone, history))
    return was_trained


def _first_pieces(plan: Plan, gone: set[str], history: History) -> np.ndarray:
    """The hashes of the first pieces of those samples in the `gone` files that were trained."""
    files = plan.manifest.files
    starts = history.starts()
    is_wanted = np.concatenate(
        [
            (history.uses[starts[key] :][: file.samples] > 0) & (key in gone)
            for key, file in zip(keys_of(files), files, strict=True)
        ]
    )
    found = [np.zeros(0, np.uint64)]
    for shard in map(plan.shard, range(len(plan.manifest.shards))):
        for number in range(len(shard)):
            part = shard.rows(number).schedule
            chosen = is_wanted[part.sample_ids] & (part.sample_offsets == 0)
            if chosen.any():
                tokens = plan.read_batch(shard, number).input_ids
                found.append(_hash_pieces(tokens, part.lengths)[chosen])
    return np.concatenate(found)
