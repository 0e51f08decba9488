"""Schedule each step as it comes, for data that does not exist in advance."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from packprep.errors import ConfigError, CorpusError
from packprep.ragged import ranges
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import Job, rank_in
from packprep.runtime.distributed.messages import Message, attempt, result_of, shared_error
from packprep.runtime.megatron import incoming
from packprep.runtime.megatron.incoming import PADDED, REAL, SAMPLE, SLOTS, Field, Incoming
from packprep.runtime.megatron.results import OnlineStep, send_back
from packprep.runtime.megatron.saved import next_planned_step
from packprep.runtime.megatron.settings import as_iterator, default_device, groups_of, online_run
from packprep.runtime.replay.batch import Filler
from packprep.runtime.replay.options import end_stages
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.routes import NOBODY, all_to_all_route
from packprep.runtime.replay.share import Columns, pack_columns
from packprep.runtime.replay.slots import DUMMY_ID, lay_out, packs_on, with_dummies
from packprep.runtime.replay.tensors import Device, stage, use_given_device
from packprep.schedule import Schedule, as_arrays
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run


def wrap_data_iterator(
    data_iterator: Any,
    config: Any,
    num_microbatches: int,
    pg_collection: Any = None,
    *,
    step: int | None = None,
    device: Device = None,
    **settings: Any,
) -> tuple[Any, int, float, float]:
    """Megatron-Core's function of this name, with any of our schedulers. See `docs/online.md`.

    Every rank calls it once a step. It returns the iterator of packed micro-batches, their number,
    and the sums of the step's real lengths and of their squares. With a `PackedReader` for the
    iterator, on every rank, it gives the plan's next step, or the one that `step` names.
    """
    job = Job.of(groups_of(pg_collection))
    use_given_device(device)
    if isinstance(data_iterator, PackedReader):
        if settings:
            raise ConfigError(f"{min(settings)}= has no effect on a saved plan. Leave it out.")
        return next_planned_step(data_iterator, config, job, step, device)
    if step is not None:
        raise ConfigError("step= is for a PackedReader. Leave it out.")
    given = list(data_iterator) if isinstance(data_iterator, list | tuple) else [data_iterator]
    data = next((iterator for iterator in given if iterator is not None), None)
    vpp = getattr(config, "virtual_pipeline_model_parallel_size", None) or 1

    def skip() -> Message:
        """A later stage's iterator keeps level with the first one's."""
        if data is not None and not job.reads:
            incoming.draw(data, num_microbatches)
        return Message()

    def draw() -> tuple[Run, Incoming]:
        from packprep.planner.sample_count.schedulers import find_scheduler

        for other in stages:
            other.checked()
        if len(given) != vpp and data_iterator is not None:
            raise ConfigError(f"There are {len(given)} data iterators for {vpp} virtual stages.")
        run = online_run(config, pg_collection, job, settings)
        find_scheduler(run.steps.scheduler)
        if data is None and rank_in(job.dp_cp) % run.grid.cp == 0:
            raise ConfigError("The first stage has no data iterator. Pass one on its TP rank 0.")
        return run, incoming.unpack([] if data is None else incoming.draw(data, num_microbatches))

    message = None
    if rank_in(job.tp) == 0:
        stages = wire.gather(job.pp, wire.message_of(skip))
        if job.reads:
            message = wire.message_of(lambda: _schedule(attempt(draw), job))
        message = wire.broadcast(job.pp, message)
    totals = wire.broadcast(job.tp, message and replace(message, arrays={})).checked().values
    iterators: list[Any] = [None] * vpp
    if message:
        asks = [iterator is not None for iterator in given] if len(given) == vpp else [False] * vpp
        whole = [end or asked for end, asked in zip(end_stages(job, vpp), asks, strict=True)]
        iterators = _iterators(message, whole, job, default_device(device))
    result = iterators if vpp > 1 or isinstance(data_iterator, list | tuple) else iterators[0]
    return result, totals["waves"], totals["sum"], totals["squares"]


def _schedule(drawn: tuple[Run, Incoming] | Exception, job: Job) -> Message:
    """The step, with this rank's rows. Two collectives gather the lengths, and one moves rows."""
    from packprep.planner.sample_count.schedulers import schedule_step

    offer = wire.message_of(lambda: _offer(*result_of(drawn)))
    offers = [message.checked() for message in wire.gather(job.dp_cp, offer)]
    run, samples = result_of(drawn)
    grid = run.grid
    fields = _compare(offers, grid.cp)
    tables = [message.arrays["pieces"] for message in offers[:: grid.cp]]
    pieces = np.concatenate(tables)
    owners = np.repeat(np.arange(0, grid.ranks, grid.cp), list(map(len, tables)))
    rank = rank_in(job.dp_cp)
    values: dict[str, Any] = {"waves": 0, "sum": 0.0, "squares": 0.0}
    values |= {"cp": grid.cp, "dynamic": grid.dynamic_cp}
    arrays = {"pieces": pieces, "owners": owners}
    arrays["sizes"] = offers[rank - rank % grid.cp].arrays["sizes"]
    if not len(pieces):
        return Message(values, arrays)
    _check_fit(pieces, owners, run)
    schedule = schedule_step(pieces[:, PADDED], run)
    real = pieces[:, REAL]
    values |= {"sum": float(real.sum()), "squares": float((real * real).sum())}
    values |= {"waves": int(schedule.micro_batch[-1]) + 1, "fields": fields}
    schedule = replace(schedule, lengths=pieces[schedule.sample_ids, SLOTS])
    schedule = with_dummies(schedule, run, fixed_shapes=False)

    senders = np.append(owners, NOBODY)[schedule.sample_ids]
    route = all_to_all_route(rank, grid.ranks, schedule, senders, "whole", head=0)
    owned = pieces[schedule.sample_ids[senders == rank]]
    places = ranges(incoming.piece_starts(samples.sizes, owned), owned[:, SLOTS])[route.send]
    width = sum(field.width for field in fields)
    rows = samples.rows.take(places, axis=0) if len(places) else np.empty((0, width), np.uint8)
    rows = wire.all_to_all(job.dp_cp, rows, route.sent, route.received).take(route.keep, axis=0)
    return Message(values, arrays | as_arrays(schedule) | {"rows": rows})


def _offer(run: Run, samples: Incoming) -> Message:
    """This rank's lengths, and what must match the other ranks'. Default settings are left out."""
    settings = {k: v for k, v in run.config.to_json().items() if v != getattr(PlanConfig, k, None)}
    values = {"run": settings, "fields": samples.fields, "packed": samples.packed}
    values["digest"] = xxhash.xxh3_64_hexdigest(samples.rows.tobytes()) if run.grid.cp > 1 else ""
    return Message(values, {"pieces": samples.pieces, "sizes": samples.sizes})


def _compare(offers: Sequence[Message], cp: int) -> list[Field]:
    """Returns the samples' fields. Every rank has every offer, so all raise the same error."""
    first = offers[0].values["run"]
    for rank, offer in enumerate(offers):
        settings = offer.values["run"]
        if settings != first:
            name = next(name for name in first | settings if settings.get(name) != first.get(name))
            text = f"{name}: rank 0 has {first.get(name)}, and rank {rank} has {settings.get(name)}"
            raise shared_error(ConfigError, f"DP and CP ranks disagree on {text}. Use one config.")
    loaded = [rank for rank, offer in enumerate(offers) if offer.values["fields"]]
    for rank in loaded:
        offer = offers[rank]
        wanted = _shape(offers[loaded[0]])
        if _shape(offer) != wanted:
            text = f"rank {loaded[0]} has {wanted}, and rank {rank} has {_shape(offer)}"
            raise shared_error(CorpusError, f"The batch mixes shapes: {text}. Use one dataset.")
        lead = offers[rank - rank % cp]
        same_lengths = np.array_equal(offer.arrays["pieces"], lead.arrays["pieces"])
        if not same_lengths or offer.values["digest"] != lead.values["digest"]:
            raise shared_error(
                CorpusError,
                f"Ranks {rank - rank % cp} and {rank} share a CP group but drew different "
                "samples. Shard the data by DP rank alone.",
            )
    return [Field(*field) for field in offers[loaded[0]].values["fields"]] if loaded else []


def _shape(offer: Message) -> str:
    kind = "packs" if offer.values["packed"] else "samples"
    return f"{kind} of {incoming.describe(offer.values['fields'])}"


def _check_fit(pieces: np.ndarray, owners: np.ndarray, run: Run) -> None:
    piece = pieces[:, PADDED].argmax()
    if pieces[piece, PADDED] > run.longest_piece:
        raise shared_error(
            CorpusError,
            f"Sample {pieces[piece, SAMPLE]} of DP rank {owners[piece] // run.grid.cp} has "
            f"{pieces[piece, PADDED]:,} padded tokens, and a pack holds {run.longest_piece:,}. "
            "Raise max_seqlen_per_dp_cp_rank, or cut the sample.",
        )


def _iterators(message: Message, whole: list[bool], job: Job, device: torch.device) -> list[Any]:
    """One for each virtual stage. Those that are not `whole` get only lengths."""
    step = OnlineStep.from_message(message)
    iterators = []
    for has_tokens in whole:
        batches = _batches(step, message, has_tokens, job, device) if step.schedule else []
        iterator = as_iterator(batches)
        iterator.send_back = partial(send_back, step, job.dp_cp)
        iterators.append(iterator)
    return iterators


def _batches(
    step: OnlineStep, message: Message, has_tokens: bool, job: Job, device: torch.device
) -> list[dict[str, torch.Tensor]]:
    assert step.schedule
    packs = packs_on(rank_in(job.dp_cp), step.schedule)
    batches = stage(_columns(step, packs, message, has_tokens, job), device).by_batch()
    for batch in batches:
        for name in batch.keys() & {"max_seqlen", "local_cp_size"}:
            batch[name] = batch[name][0]  # Megatron wants scalars
    are_fillers = packs.sample_ids[packs.bounds[:-1]] == DUMMY_ID
    kinds = [Filler if is_filler else dict for is_filler in are_fillers]
    return [kind(batch) for kind, batch in zip(kinds, batches, strict=True)]


def _columns(
    step: OnlineStep, packs: Schedule, message: Message, has_tokens: bool, job: Job
) -> Columns:
    real = np.append(step.pieces[:, REAL], 0)[packs.sample_ids]
    columns, longest = pack_columns(replace(packs, lengths=real))
    del columns["sample_ids"], columns["sample_offsets"]
    columns["max_seqlen"] = np.array(longest, np.int32), [1] * packs.packs
    if message.values["dynamic"]:
        columns["local_cp_size"] = packs.cp_size.copy(), [1] * packs.packs
    if has_tokens:
        slots = lay_out(rank_in(job.dp_cp), packs, "whole")
        fields = [Field(*field) for field in message.values["fields"]]
        filled = np.flatnonzero(~slots.padding_mask)
        tensors = incoming.from_rows(message.arrays["rows"], filled, sum(slots.sizes), fields)
        np.copyto(tensors["position_ids"].numpy(), slots.position_ids, where=slots.padding_mask)
        columns |= {name: (values, slots.sizes) for name, values in tensors.items()}
    return columns
