"""Where a new plan starts: what was trained before it, and what it must hold out."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError
from packprep.plan.manifest import Link, Manifest
from packprep.plan.stored import Plan
from packprep.settings.config import PlanConfig
from packprep.stages import holdout
from packprep.stages.history import History, keys_of
from packprep.stages.progress import progress_of
from packprep.tasks.workers import Workers
from packprep.wording import counted

_log = logging.getLogger("packprep")


@dataclass(frozen=True, kw_only=True)
class Start:
    history: History  # in the new plan's numbering
    chain: list[Link]
    parent: Manifest | None = None
    left: np.ndarray | None = None  # the parent's whole uses that remain, if the corpus is its own
    is_held: np.ndarray | None = None  # by sample, if any is


def find_start(corpus: Corpus, config: PlanConfig, parent: Plan | None, workers: Workers) -> Start:
    if parent:
        start = _after(parent, corpus, config)
    else:
        start = Start(history=History.empty(corpus.files), chain=[])
    history = start.history
    if not config.holdout and not len(history.held):
        return start
    if parent and len(history.held):
        _check_hashes_compare(parent.manifest.settings, config)
        _check_image_sizes_compare(parent.manifest, corpus)
    hashes = holdout.content_hashes(corpus, workers)
    held = history.held
    if config.holdout:
        was_trained = np.zeros(len(hashes), bool)
        if parent:
            earlier = history, start.chain, parent.folder
            was_trained = holdout.trained_copies(corpus, hashes, *earlier, workers)
        held = holdout.choose(corpus, hashes, held, was_trained, config.holdout)
    is_held = holdout.are_among(hashes, held)
    if config.holdout and not is_held.any():
        raise ConfigError(
            "--holdout finds no sample that has two tokens and has not been trained. Add a new "
            "source, or leave it out."
        )
    history = replace(history, held=held)
    return replace(start, history=history, is_held=is_held if is_held.any() else None)


def _after(parent: Plan, corpus: Corpus, config: PlanConfig) -> Start:
    manifest = parent.manifest
    vocabularies = {manifest.vocabulary, corpus.prepared.vocabulary} - {None}
    if len(vocabularies) > 1:
        raise ConfigError(
            f"--after {config.after} has another tokenizer, so its samples cannot be recognised "
            "and the same id would mean another token. Use that plan's --tokenizer."
        )
    steps = manifest.counts.steps if config.after_step is None else config.after_step
    found = progress_of(parent, steps)
    history = found.history.renumbered(corpus.files)
    if len(history.remnants.ids) and (corpus.planner_parts or manifest.bundles or manifest.images):
        raise ConfigError(
            f"--after {config.after}: the run has trained only some parts of "
            f"{counted(len(set(history.remnants.ids)), 'split sample')}, and the rest cannot go "
            "from or into a plan with bundles or images. Finish that plan first, or start anew."
        )
    _report_new_files(corpus, manifest, set(found.history.keys))
    left = None
    if set(keys_of(corpus.files)) == set(keys_of(manifest.files)):
        left = history.adopt(found.left, found.history)[: len(corpus.lengths)]
    link = Link(plan_id=manifest.plan_id, path=str(parent.folder), steps=steps, tokens=found.tokens)
    return Start(history=history, chain=[*manifest.chain, link], parent=manifest, left=left)


def _report_new_files(corpus: Corpus, parent: Manifest, known: set[str]) -> None:
    files = zip(corpus.files, keys_of(corpus.files), strict=True)
    new = [file.path for file, key in files if key not in known]
    gone = set(keys_of(parent.files)) - set(keys_of(corpus.files))
    changed = set(new).intersection(file.path for file in parent.files)
    if changed:
        _log.warning(
            f"{min(changed)}: its tokens or targets differ from those in the earlier plan "
            f"({counted(len(changed), 'such file')}). It counts as new, so its samples may repeat."
        )
    elif new and gone:
        _log.warning(
            f"This corpus has {counted(len(new), 'new file')}, such as {new[0]}, and lacks "
            f"{len(gone):,} of the earlier plan's. Samples that only moved to another file count "
            "as new, and may repeat."
        )


def _check_hashes_compare(earlier: PlanConfig, config: PlanConfig) -> None:
    if config.lengths:
        raise ConfigError(
            "An earlier plan holds samples out, and with --lengths they cannot be recognised. "
            "Plan from the corpus itself."
        )
    if _reading_of(earlier) != _reading_of(config):
        raise ConfigError(
            "An earlier plan holds samples out, and with another --append-eos or --chat-template, "
            "--turns, --bundle-by or limit on pixels they would get other tokens and be trained "
            "on. Use that plan's."
        )


def _check_image_sizes_compare(earlier: Manifest, corpus: Corpus) -> None:
    rule = earlier.images.rule if earlier.images else None
    if rule and corpus.images and corpus.images.facts.rule != rule:
        raise ConfigError(
            "An earlier plan holds samples out, and this --processor sizes images otherwise, so "
            "they would get other tokens and be trained on. Use that plan's."
        )


def _reading_of(config: PlanConfig) -> tuple[object, ...]:
    of_text = config.append_eos, bool(config.chat_template), config.turns or "all"
    return *of_text, config.bundle_by, config.min_pixels, config.max_pixels
