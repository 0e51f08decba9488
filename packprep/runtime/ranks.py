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
    if _distributed() and dist.get_world_size() % config.ranks:
        raise _mismatch(config, f"this job has {dist.get_world_size()} ranks")
    return int(dp_rank * config.cp + cp_rank)


def rank_from_groups(config: PlanConfig, groups: ParallelGroups) -> tuple[int, ProcessGroup | None]:
    """This process's rank in the plan, and its CP group if it has one."""
    if not _distributed():
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise ConfigError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but torch.distributed is not "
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
    return rank, _cp_group(config, groups.dp_cp or dist.group.WORLD, rank)


def _cp_group(config: PlanConfig, dp_cp: ProcessGroup | None, rank: int) -> ProcessGroup | None:
    if config.cp == 1:
        return None
    if config.dp == 1:
        return dp_cp
    first = rank - rank % config.cp
    members = dist.get_process_group_ranks(dp_cp)[first : first + config.cp]
    # Only the members take part, so ranks outside `dp_cp` need not open a reader.
    return dist.new_group(members, use_local_synchronization=True)


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _mismatch(config: PlanConfig, found: str) -> ConfigError:
    return ConfigError(
        f"The plan is for --dp {config.dp} --cp {config.cp}, but {found}, so samples would be "
        "missed or repeated. Run with the plan's layout, or make a plan for this one."
    )
