"""One pack as text, with its samples' boundaries and its targets marked."""

import logging
import os
from collections.abc import Iterator
from numbers import Integral

import numpy as np

from packprep.corpus.samples import IGNORE
from packprep.errors import ConfigError
from packprep.plan.stored import Plan, StoredStep
from packprep.ragged import bounds_of
from packprep.report.render.marked_text import Decode, as_ids, inert, marked, sizes, text_lines
from packprep.report.render.tree_text import tree_lines
from packprep.schedule import slice_packs
from packprep.settings.flags import flag
from packprep.settings.scan_config import invalid, is_number
from packprep.wording import counted, printable

_log = logging.getLogger("packprep")


def find_pack(plan: Plan, step: int, micro_batch: int, rank: int) -> StoredStep:
    """The packs that the rank runs in the step, one for each micro-batch."""
    steps = plan.manifest.counts.steps
    ranks = plan.manifest.settings.ranks
    _check("step", step, steps, f"the plan has {counted(steps, 'step')}")
    _check("rank", rank, ranks, f"the plan has {counted(ranks, 'rank')}")
    stored = plan.step(int(step), int(rank))
    packs = stored.schedule.packs
    reason = f"step {step} has {counted(packs, 'pack')} for each rank"
    _check("micro_batch", micro_batch, packs, reason)
    return stored


def _check(name: str, value: int, count: int, reason: str) -> None:
    if not is_number(value, Integral) or value < 0:
        raise invalid(name, f"a whole number from 0 to {count - 1}", value)
    if value >= count:
        raise ConfigError(f"{flag(name)} {value} is too large: {reason}. Give 0 to {count - 1}.")


def decoder(plan: Plan, tokenizer: str | os.PathLike[str] | None, trust_code: bool) -> Decode:
    """With the given tokenizer, or else the plan's, or else as ids."""
    from packprep.corpus.text.tokenizer import load_tokenizer

    if tokenizer is not None:
        return load_tokenizer(os.fspath(tokenizer), trust_code).decode
    if plan.manifest.tokenizer:
        try:  # the plan may be anyone's, so its own --trust-remote-code does not count
            return load_tokenizer(str(plan.manifest.tokenizer), trust_code).decode
        except ConfigError as error:
            _log.warning(f"showing token ids. {inert(str(error))}")
    elif not plan.manifest.settings.lengths:
        _log.info("Showing token ids. To see text, pass --tokenizer.")
    return as_ids


def pack_lines(plan: Plan, stored: StoredStep, pack: int, decode: Decode) -> Iterator[str]:
    schedule = stored.schedule
    pieces = range(schedule.bounds[pack], schedule.bounds[pack + 1])
    bounds = bounds_of(schedule.lengths[pieces.start : pieces.stop])
    first_rank = schedule.rank[pack]
    last_rank = first_rank + schedule.cp_size[pack] - 1
    ranks = f"ranks {first_rank} to {last_rank}" if last_rank > first_rank else f"rank {last_rank}"
    place = f"Step {schedule.step[pack]}, micro-batch {schedule.micro_batch[pack]}, {ranks}"
    if not pieces:
        yield f"{place}: a filler pack, with no sample."
        return
    tokens = None if plan.manifest.settings.lengths else plan.read_packs(stored, np.array([pack]))
    held = sizes(bounds[-1], stored.loss_tokens[pack])
    yield f"{place}: {counted(len(pieces), 'piece')}, {held}."
    if tokens is None:
        yield "The plan was made with --lengths, so it has no tokens to show.\n"
    else:
        yield f"The model learns to predict what is {marked('marked')}."
    if tokens and schedule.branches:
        yield from tree_lines(slice_packs(schedule, pack, pack + 1), tokens, decode)
        return
    for number, piece in enumerate(pieces):
        start, stop = bounds[number : number + 2]
        name = f"sample {schedule.sample_ids[piece]}"
        if schedule.sample_offsets[piece]:
            name += f", from token {schedule.sample_offsets[piece]:,}"
        if tokens is None:
            yield f"--- {name}: {counted(stop - start, 'token')}"
            continue
        mask = tokens.loss_mask[start:stop]  # by slot: whether the next token is a target
        yield f"\n--- {name}: {sizes(stop - start, mask.sum())}"
        ids = tokens.input_ids[start:stop]
        is_target = np.r_[False, mask[:-1]]
        shown = 0
        for image in schedule.images.of_piece(piece) if schedule.images else ():
            if shown < image.start:
                yield from text_lines(
                    ids[shown : image.start], is_target[shown : image.start], decode
                )
            within = "" if image.kind == "file" else "in "
            yield f"[image {within}{printable(image.path)}: {counted(image.tokens, 'token')}]"
            shown = image.stop
        if shown < len(ids):
            yield from text_lines(ids[shown:], is_target[shown:], decode)
        label = int(tokens.last_labels[number])
        if label != IGNORE:
            following = marked(decode([label]).replace("\n", "\\n"))
            yield f"The sample is cut here. The last slot predicts its next token, {following}."
