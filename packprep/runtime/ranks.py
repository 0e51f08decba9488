"""Which of the plan's ranks this process is. Every size that can be known is checked."""

import operator
import os
from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed import ProcessGroup

from packprep.config import PlanConfig
from packprep.errors import ConfigError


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


def rank_from_groups(config: PlanConfig, groups: ParallelGroups) -> tuple[int, ProcessGroup | None]:
    """This process's rank in the plan, and its CP group if it has one."""
    if not _distributed():
        if _job_size() not in (None, 1):
            raise ConfigError(
                f"WORLD_SIZE is {_job_size()}, but torch.distributed is not "
                "initialized, so every process would read the same samples. Call "
                "init_process_group first, or pass dp_rank=."
            )
        if config.ranks > 1:
            raise _mismatch(config, "this process runs alone, with no dp_rank= given")
        return 0, None

    tp, pp = (dist.get_world_size(group) if group else 1 for group in (groups.tp, groups.pp))
    if groups.tp and tp != config.tp:
        raise _mismatch(config, f"the TP group has {tp} ranks, and the plan has --tp {config.tp}")
    if pp > 1:
        raise _mismatch(config, f"the PP group has {pp} ranks, and the plan has no pipeline")
    size = dist.get_world_size(groups.dp_cp) if groups.dp_cp else dist.get_world_size() // tp
    if size != config.ranks:
        raise _mismatch(config, f"this job has {size} ranks for DP and CP")
    if size == 1:
        return 0, None
    if tp > 1 and not groups.dp_cp:
        raise ConfigError("With a TP group, the whole job is not the DP and CP group. Pass dp_cp=.")
    rank = dist.get_rank(groups.dp_cp)
    return rank, _cp_group(config, groups, rank)


def _cp_group(config: PlanConfig, groups: ParallelGroups, rank: int) -> ProcessGroup | None:
    dp_cp = groups.dp_cp or dist.group.WORLD
    ranks, first = dist.get_process_group_ranks(dp_cp), rank - rank % config.cp
    own = ranks[first : first + config.cp]
    if groups.cp and (given := dist.get_process_group_ranks(groups.cp)) != own:
        raise _mismatch(config, f"the CP group has the ranks {given} instead of {own}")
    if config.cp == 1:
        return None
    if groups.cp or config.dp == 1:
        return groups.cp or dp_cp
    # Every rank of the job creates every group, in one order. Creating a group among its members
    # alone hangs when they do not belong to equally many groups already.
    every = [ranks[start : start + config.cp] for start in range(0, len(ranks), config.cp)]
    if len(ranks) < dist.get_world_size():
        every = [own] * dist.get_world_size()
        dist.all_gather_object(every, own)
    created = {members: dist.new_group(members) for members in sorted(set(map(tuple, every)))}
    return created[tuple(own)]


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
