"""Whether a rank can read the user's plan, and each way of reading gives the same batches."""

import json
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from packprep.errors import PlanError
from packprep.plan.stored import Plan
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.groups import ParallelGroups
from packprep.runtime.doctor.findings import Check, NotRun
from packprep.runtime.replay.batch import Step
from packprep.runtime.replay.reader import PackedReader
from packprep.settings.config import PlanConfig
from packprep.wording import counted

_MOST_SHARDS = 16  # that a rank opens, so that a plan of any size takes seconds
_SEQ_LEN = 256
_SAMPLES_PER_RANK = 32
_STEPS = 4
_VOCABULARY = 100_000  # above 16 bits, as most are


def read_plan(folder: str | None, corpus: tuple[str, ...], rank: int) -> str:
    """Every shard must be there. In some, from the first to the last, a step is read."""
    if folder is None:
        raise NotRun("no PLAN was given")
    plan = Plan(folder)
    manifest = plan.manifest
    plan.find_corpus(corpus or None)
    own_rank = rank % (manifest.settings.dp * manifest.settings.cp)
    chosen = np.unique(np.linspace(0, len(manifest.shards) - 1, _MOST_SHARDS).astype(int))
    for number in chosen:
        stored = plan.step(manifest.shards[number].first_step, own_rank)
        if not manifest.settings.lengths:
            plan.read_packs(stored, np.arange(stored.schedule.packs))
    shards = counted(len(manifest.shards), "shard")
    return f"plan {manifest.plan_id}: read a step in {len(chosen)} of {shards}"


def count_ranks() -> str:
    found = wire.all_gather(dist.group.WORLD, np.array(dist.get_rank())).tolist()
    if found != list(range(dist.get_world_size())):
        raise PlanError(f"An all-gather of the ranks' numbers gave {found}.")
    return f"{len(found)} ranks answer"


def ways(make_plan: Callable[..., object], device: torch.device) -> dict[str, Check]:
    compare = partial(_compare_with_direct, make_plan, device)
    return {
        "reroute by all-to-all": partial(compare, "dp", reroute=True),
        "reroute by all-gather": partial(compare, "dp", reroute=True, transport="all_gather"),
        "broadcast over TP": partial(compare, "tp", broadcast=True),
        "broadcast over PP": partial(compare, "pp", broadcast=True, whole_batches=True),
    }


def _compare_with_direct(
    make_plan: Callable[..., object], device: torch.device, axis: str, **options: Any
) -> str:
    """The whole job is one axis of a small plan. Each rank makes its own, equal, copy of that."""
    ranks = dist.get_world_size()
    samples = _SAMPLES_PER_RANK * ranks
    layout: dict[str, Any] = {axis: ranks, "global_batch_size": samples // _STEPS}
    config = PlanConfig(seq_len=_SEQ_LEN, scheduler="dp_balanced", **layout)
    groups = ParallelGroups(**{"dp_cp" if axis == "dp" else axis: dist.group.WORLD})
    with tempfile.TemporaryDirectory() as folder:
        plan = Path(folder, "plan")
        make_plan(_write_corpus(Path(folder, "corpus.jsonl"), samples), plan, config, workers=1)
        direct = PackedReader(plan, dp_rank=dist.get_rank() % config.dp, device=device)
        wanted = _values(direct)
        found = _values(PackedReader(plan, groups=groups, device=device, **options))
    if found != wanted:
        raise PlanError("Its batches differ from those that are read directly.")
    return f"{_STEPS} steps equal those that are read directly"


def _write_corpus(path: Path, samples: int) -> Path:
    """No random numbers, which could differ between the ranks' releases of numpy."""
    with path.open("w") as file:
        for number in range(samples):
            length = 2 + number**2 % 97
            ids = [(number * 7919 + place) % _VOCABULARY for place in range(length)]
            mask = [int(place >= length // 3) for place in range(length)]
            print(json.dumps({"input_ids": ids, "loss_mask": mask}), file=file)
    return path


def _values(steps: Iterable[Step]) -> list[Any]:
    fields = (value for step in steps for batch in step for value in vars(batch).values())
    return [(value.device, value.tolist()) for value in fields if torch.is_tensor(value)]
