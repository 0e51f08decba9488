"""What the commands do, as functions.

Only planning needs Numba, which is slow to load. So the functions that plan import it themselves.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Set
from concurrent.futures import Executor
from numbers import Integral
from typing import TYPE_CHECKING, Any

from packprep.errors import ConfigError, RowError
from packprep.plan import verify
from packprep.plan.manifest import damaged
from packprep.plan.origins import origins_of, steps_using
from packprep.plan.stored import Plan
from packprep.report.render import pack_text
from packprep.settings.config import PlanConfig
from packprep.settings.layers import make_scan_config
from packprep.settings.scan_config import invalid, is_number
from packprep.stages.chain import earlier_uses, held_out_among
from packprep.stages.history import History
from packprep.storage.files import locate
from packprep.storage.names import HOLDOUT, SKIPPED
from packprep.tasks.progress import progress
from packprep.tasks.workers import worker_count
from packprep.wording import counted, printable

if TYPE_CHECKING:
    from packprep.build import Sources
    from packprep.compare.command import PlanCommand
    from packprep.compare.layouts import Search
    from packprep.compare.render import ComparisonReport
    from packprep.corpus.discovery.search import Paths
    from packprep.report.render.summary import Summary

Folder = str | os.PathLike[str]  # a path or a URL

_log = logging.getLogger("packprep")


def make_plan(
    corpus: "Sources",
    output: Folder,
    config: PlanConfig,
    *,
    workers: int | None = None,
    force: bool = False,
    executor: Executor | None = None,
) -> "Summary":
    """Plan a corpus into the folder `output`, whole or not at all, as `packprep plan` does.

    `corpus` is a path, a URL, a glob, a `datasets.Dataset`, or a list of those. `force` replaces
    an existing plan. The tasks run on `executor`, or else on `workers` threads. Whatever is left
    out or cut is logged as a warning.

    Returns the plan's summary. Printing it gives the command's text, and its `figures` is a dict
    of the numbers. Both are measured from the plan on first use, so it must still be there.
    """
    from packprep.build import build_plan
    from packprep.report.render.summary import Summary

    manifest = build_plan(corpus, output, config, workers, force, executor)
    for line in manifest.counts.changes():
        _log.warning(line)
    return Summary(locate(output), manifest.plan_id)


def make_store(
    corpus: "Sources",
    output: Folder,
    *,
    workers: int | None = None,
    force: bool = False,
    executor: Executor | None = None,
    **settings: Any,
) -> None:
    """Scan a corpus into the token store `output`, or bring that store up to date.

    `settings` are the flags of `packprep scan`, under their names in `PlanConfig`.
    """
    from packprep.build import build_store

    scanned = build_store(corpus, output, make_scan_config(settings), workers, force, executor)
    skipped = scanned.tally["skipped_rows"]
    if skipped:
        _log.warning(f"Skipped {counted(skipped, 'bad row')}, listed in {SKIPPED}.")


def verify_plan(
    plan: Folder,
    *,
    corpus: "Paths | None" = None,
    images: bool = False,
    image_root: str | os.PathLike[str] | None = None,
) -> str:
    """Check every row of a plan, as `packprep verify` does, and return the sentence that it prints.

    It checks checksums, capacity and alignment, and that the plan holds every token once. The
    first fault raises a `PlanError`, or a `CorpusError` if an index-only plan's corpus has changed.
    `corpus` says where that corpus is now, if it has moved. With `images`, it also decodes every
    image, under `image_root` if their folder has moved.
    """
    _check_switches(images=images)
    opened = _open(plan)
    if image_root is not None and not images:
        raise ConfigError("--image-root has no effect without --images. Add that.")
    if images and not opened.manifest.images:
        raise ConfigError(f"{opened.folder}: the plan has no images. Leave --images out.")
    opened.find_corpus(corpus)
    counts = opened.manifest.counts
    with progress("Verifying", "packs", counts.packs) as advance:
        verify.verify_plan(opened, advance)
    if images and opened.manifest.images:
        from packprep.plan.images import ImageFiles, decode_all

        with progress("Decoding", "images", opened.manifest.images.count) as advance:
            decode_all(opened, ImageFiles(opened.manifest.images, image_root), advance)
    stage = opened.manifest.stage
    if stage:
        History.of(opened)
    if stage and stage.held_out:
        holdout = Plan(opened.folder / HOLDOUT)
        if getattr(holdout.manifest.stage, "holdout_of", None) != opened.manifest.plan_id:
            raise damaged(holdout.folder, "it is not this plan's holdout")
        verify_plan(str(holdout.folder), corpus=corpus, images=images, image_root=image_root)
    for name in opened.strays:
        _log.warning(f"packs/{name} is not part of this plan. Delete it.")

    config = opened.manifest.settings
    tokens = f"each of {counted(counts.tokens // config.epochs, 'token')} exactly once"
    if config.after:
        tokens = f"{counted(counts.tokens, 'token')}, each as often as this stage uses it"
    elif config.blends:
        tokens = f"{counted(counts.tokens, 'token')}, each as often as the blend uses its sample"
    elif config.epochs > 1:
        tokens += f" in each of {config.epochs} epochs"
    return f"{printable(plan)} is sound: {counted(counts.packs, 'pack')} hold {tokens}."


def show_pack(
    plan: Folder,
    *,
    step: int = 0,
    micro_batch: int = 0,
    rank: int = 0,
    tokenizer: str | os.PathLike[str] | None = None,
    processor: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    ids: bool = False,
    corpus: "Paths | None" = None,
) -> str:
    """The pack that `rank` runs in one micro-batch of a step, as `packprep show` prints it.

    Each sample has a heading, and its targets stand between ⟦ and ⟧. The text is decoded with
    `tokenizer`, a hub name or a folder, or else with the plan's. With `ids`, or with no tokenizer,
    token ids are shown. A tokenizer may run its own code only with `trust_remote_code`, whatever
    the plan was made with. `corpus` says where an index-only plan's corpus is now, if it has moved.
    """
    _check_switches(ids=ids, trust_remote_code=trust_remote_code)
    if tokenizer and processor:
        raise ConfigError("--processor brings its own tokenizer. Leave --tokenizer out.")
    tokenizer = processor or tokenizer
    if not isinstance(tokenizer, str | os.PathLike | None):
        kind = type(tokenizer).__name__
        raise ConfigError(f"--tokenizer must be a hub name or a folder, not a {kind}.")
    if ids and tokenizer:
        raise ConfigError("--tokenizer has no effect with --ids. Give one of them.")
    opened = _open(plan)
    stored = pack_text.find_pack(opened, step, micro_batch, rank)
    opened.find_corpus(corpus)
    decode = pack_text.as_ids if ids else pack_text.decoder(opened, tokenizer, trust_remote_code)
    return "\n".join(pack_text.pack_lines(opened, stored, micro_batch, decode))


def trace_samples(
    plan: Folder, ids: int | Iterable[int], *, steps: bool = False
) -> list[dict[str, Any]]:
    """Where each sample came from: the list that `packprep trace --json` prints.

    `ids` is one sample id or several, such as a batch's `sample_ids`. Each gets a dict with its
    `id`, `source`, `file`, `row` (from 0) and `line` (from 1, or None if rows are not lines).
    With `steps` the whole plan is read, and each dict also has the `steps` of the sample's pieces.
    A plan that continues others then adds `earlier`: each one's `plan`, `plan_id`, `id` and trained
    `steps`. A plan with a holdout adds `held_out`.
    """
    _check_switches(steps=steps)
    samples = _sample_ids(ids)
    opened = _open(plan)
    found = [origin.as_dict() for origin in origins_of(opened.manifest, samples)]
    if steps:
        steps_by_id = steps_using(opened, samples)
        found = [origin | {"steps": steps_by_id[origin["id"]]} for origin in found]
    if steps and opened.manifest.chain:
        earlier = earlier_uses(opened, samples)
        found = [origin | {"earlier": earlier[origin["id"]]} for origin in found]
    if opened.manifest.stage and opened.manifest.stage.held_out:
        held = held_out_among(opened, samples)
        found = [origin | {"held_out": origin["id"] in held} for origin in found]
    return found


def compare_layouts(
    corpus: "Sources", *, gpus: int | None = None, workers: int | None = None, **settings: Any
) -> "ComparisonReport":
    """Simulate ways to pack a corpus, as `packprep compare` does. Nothing is written.

    `settings` are the fields of `PlanConfig` except `scheduler`, and `max_seqlen_per_dp_cp_rank`.
    With `gpus`, every layout of that many GPUs is ranked, and `dp`, `cp`, `pp` and `dynamic_cp`
    narrow the search. Without it, the layout is the one that the settings give.

    Printing the result gives the command's text. Its `figures` is the dict that `--json` prints,
    and its `config` is the winner's `PlanConfig`, ready for `make_plan`.
    """
    from packprep.compare.command import PlanCommand, checked_keywords
    from packprep.compare.layouts import make_search

    settings = checked_keywords(settings)
    search = make_search(settings, settings, gpus)
    if isinstance(corpus, Iterator | Set):  # the scan and the command must list the same paths
        corpus = list(corpus)
    return run_comparison(corpus, search, PlanCommand(corpus=corpus, typed=settings), workers)


def run_comparison(
    corpus: "Sources", search: "Search", command: "PlanCommand", workers: int | None
) -> "ComparisonReport":
    """The part of `compare_layouts` that the command shares. Its settings may come from files."""
    from packprep.build import scan_lengths
    from packprep.compare.comparison import compare
    from packprep.compare.render import ComparisonReport

    workers = worker_count(workers)
    scanned = scan_lengths(corpus, search.layouts(1)[0], workers)
    try:
        comparison = compare(scanned.lengths, scanned.source_bounds, search, workers)
    except RowError as error:
        raise scanned.fault(error) from None
    return ComparisonReport(comparison, command)


def _open(plan: Folder) -> Plan:
    if not isinstance(plan, str | os.PathLike):
        raise ConfigError(f"Name the plan by its folder or URL, not by a {type(plan).__name__}.")
    return Plan(plan)


def _check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise invalid(name, "True or False", value)


def _sample_ids(ids: Any) -> list[int]:
    if hasattr(ids, "tolist"):  # an array or a tensor
        ids = ids.tolist()
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | bytes) else [ids]
    for sample in listed:
        if not is_number(sample, Integral):
            raise ConfigError(f"A sample id is a whole number, not {sample!r:.60}.")
    return list(map(int, listed))
