"""Which of the plan's ranks this process is. Every size that can be known is checked."""

import operator
import os
from dataclasses import dataclass
from itertools import product

import torch.distributed as dist
from torch.distributed import ProcessGroup

from packprep.config import PlanConfig
from packprep.errors import ConfigError

CpGroups = dict[int, ProcessGroup]  # by size, for the sizes above 1


@dataclass(frozen=True, kw_only=True)
class ParallelGroups:
    """This process's groups. In `dp_cp`, the ranks of a CP group are neighbours."""

    dp_cp: ProcessGroup | None = None
    cp: ProcessGroup | None = None  # without it, the reader may have to create the CP groups
    tp: ProcessGroup | None = None
    pp: ProcessGroup | None = None


def rank_from_numbers(
    config: PlanConfig, dp_rank: int, cp_rank: int, dp_size: int | None, cp_size: int | None
) -> int:
    axes = ("dp", dp_rank, dp_size, config.dp), ("cp", cp_rank, cp_size, config.cp)
    for axis, rank, size, planned in axes:
        if size not in (None, planned):
            raise _mismatch(config, f"{axis}_size is {size}")
        if not 0 <= operator.index(rank) < planned:
            raise _mismatch(config, f"{axis}_rank is {rank}")
    # TP and PP may repeat the plan's ranks, but no job can cover them with a part left over.
    if (job := _job_size()) and job % config.ranks:
        raise _mismatch(config, f"this job has {job} ranks")
    return int(dp_rank * config.cp + cp_rank)


def rank_from_groups(config: PlanConfig, groups: ParallelGroups) -> tuple[int, CpGroups]:
    """This process's rank in the plan, and its CP groups."""
    if not _distributed():
        if _job_size() not in (None, 1):
            raise ConfigError(
                f"WORLD_SIZE is {_job_size()}, but torch.distributed is not "
                "initialized, so every process would read the same samples. Call "
                "init_process_group first, or pass dp_rank=."
            )
        if config.ranks > 1:
            raise _mismatch(config, "this process runs alone, with no dp_rank= given")
        return 0, {}

    tp, pp = (dist.get_world_size(group) if group else 1 for group in (groups.tp, groups.pp))
    if groups.tp and tp != config.tp:
        raise _mismatch(config, f"the TP group has {tp} ranks, and the plan has --tp {config.tp}")
    if groups.pp and pp != config.pp:
        raise _mismatch(config, f"the PP group has {pp} ranks, and the plan has --pp {config.pp}")
    size = dist.get_world_size(groups.dp_cp) if groups.dp_cp else dist.get_world_size() // tp // pp
    if size != config.ranks:
        raise _mismatch(config, f"this job has {size} ranks for DP and CP")
    if size == 1:
        return 0, {}
    if tp * pp > 1 and not groups.dp_cp:
        raise ConfigError(
            "With a TP or PP group, the whole job is not the DP and CP group. Pass dp_cp=."
        )
    rank = dist.get_rank(groups.dp_cp)
    return rank, _cp_groups(config, groups, rank)


def _cp_groups(config: PlanConfig, groups: ParallelGroups, rank: int) -> CpGroups:
    dp_cp = groups.dp_cp or dist.group.WORLD
    assert dp_cp is not None
    ranks = dist.get_process_group_ranks(dp_cp)
    found: CpGroups = {config.ranks: dp_cp}
    if groups.cp:
        own = ranks[rank - rank % config.cp :][: config.cp]
        if (given := dist.get_process_group_ranks(groups.cp)) != own:
            raise _mismatch(config, f"the CP group has the ranks {given} instead of {own}")
        found[config.cp] = groups.cp
    missing = [size for size in config.cp_sizes if size > 1 and size not in found]
    # Every rank of the job creates every group, in one order. Creating a group among its members
    # alone hangs when they do not belong to equally many groups already.
    every = [ranks]
    if missing and len(ranks) < dist.get_world_size():
        every = [ranks] * dist.get_world_size()
        dist.all_gather_object(every, ranks)
    for size, members in product(missing, sorted(set(map(tuple, every)))):
        for start in range(0, len(members), size):
            group = dist.new_group(members[start : start + size])
            if ranks[rank] in members[start : start + size]:
                found[size] = group
    return {size: found[size] for size in config.cp_sizes if size > 1}


def _job_size() -> int | None:
    if _distributed():
        return dist.get_world_size()
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else None


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _mismatch(config: PlanConfig, found: str) -> ConfigError:
    return ConfigError(
        f"The plan is for --dp {config.dp} --cp {config.cp}, but {found}, so samples would be "
        "missed or repeated. Run with the plan's layout, or make a plan for this one."
    )
