"""A job's process groups: as a trainer gives them, and the CP groups that a plan adds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from packprep.errors import ConfigError
from packprep.runtime.distributed.meeting import Meeting
from packprep.runtime.distributed.messages import Message
from packprep.runtime.distributed.wire import gather

_DP_NAMES = "dp", "ddp", "fsdp", "data", "replicate", "shard"
_UNCREATED = (
    "This batch has no CP group: creating one takes every rank of the job, and this rank read the "
    "step without the others. Loop over the reader on all ranks, or pass the group in "
    "groups=ParallelGroups(cp=...)."
)
# Groups are dear and are never freed, so each is made once in a job, for all its readers.
_created: WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = WeakKeyDictionary()
# A trainer's own. Only their members know of these, so creating must not skip them.
_lent: WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class ParallelGroups:
    """This process's groups. In `dp_cp`, the ranks of a CP group are neighbours."""

    dp_cp: ProcessGroup | None = None
    cp: ProcessGroup | None = None  # without it, the reader may have to create the CP groups
    tp: ProcessGroup | None = None
    pp: ProcessGroup | None = None

    @classmethod
    def from_mesh(cls, mesh: DeviceMesh, *, dp: str | Sequence[str] | None = None) -> Self:
        """From the job's whole mesh, on every rank. Its dimensions are cp, tp, pp and those of DP.

        `dp` names the latter, where their names do not say so, as dp_shard or fsdp do.
        """
        names = list(mesh.mesh_dim_names or ())
        data = [dp] if isinstance(dp, str) else dp
        if data is None:
            data = [name for name in names if name.split("_")[0] in _DP_NAMES]
        if not names or set(names) - {"cp", "tp", "pp"} != set(data):
            raise ConfigError(
                f"The mesh has the dimensions {names}, of which {list(data)} are taken for DP. "
                "Name the others cp, tp and pp, and pass those that see different samples as dp=."
            )
        given = {name: mesh.get_group(name) for name in ("cp", "tp", "pp") if name in names}
        inner = [name for name in names if name in data] + ["cp"] * ("cp" in names)
        if "cp" in names and any(names.index(name) > names.index("cp") for name in data):
            raise ConfigError(f"The mesh has the dimensions {names}. Put cp after those of DP.")
        if len(inner) < 2:
            return cls(dp_cp=mesh.get_group(inner[0]) if inner else None, **given)
        # With DP and CP as its last dimensions, each line of the mesh is one DP and CP group.
        outer = [name for name in names if name not in inner]
        ranks = mesh.mesh.permute([names.index(name) for name in outer + inner])
        lines = ranks.flatten(len(outer)).reshape(-1, ranks[(0,) * len(outer)].numel()).tolist()
        return cls(dp_cp=_create(lines), **given)

    @classmethod
    def from_megatron(cls) -> Self:
        """From Megatron-Core's `parallel_state`, once that is initialized."""
        try:
            from megatron.core import parallel_state as state
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{error}. Run: pip install megatron-core") from None
        if not state.model_parallel_is_initialized():
            raise ConfigError("Megatron has no groups yet. Call initialize_model_parallel first.")
        return cls(
            dp_cp=state.get_data_parallel_group(with_context_parallel=True),
            cp=state.get_context_parallel_group(),
            tp=state.get_tensor_model_parallel_group(),
            pp=state.get_pipeline_model_parallel_group(),
        )


class UncreatedGroup:
    """Stands for a CP group that one rank alone cannot create. None would mean the whole job."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ConfigError(_UNCREATED)

    def __hash__(self) -> int:  # torch.distributed looks groups up in dictionaries
        raise ConfigError(_UNCREATED)


class CpGroups:
    """This rank's CP group of each size that a run uses. Creating one takes the whole job."""

    def __init__(
        self, dp_cp: ProcessGroup | None, given: ProcessGroup | None, sizes: Iterable[int]
    ) -> None:
        self._dp_cp = dp_cp
        self._by_size: dict[int, ProcessGroup | None] = {size: None for size in sizes if size > 1}
        for group in dp_cp, given:
            if group and group.size() in self._by_size:
                self._by_size[group.size()] = group

    @property
    def sizes(self) -> list[int]:
        """Those above 1."""
        return sorted(self._by_size)

    def of_size(self, size: int) -> Any:
        if size == 1 or self._dp_cp is None:
            return None
        return self._by_size.get(size) or UncreatedGroup()

    def missing_sizes(self) -> list[int]:
        """After taking up the groups that other readers have created. This needs no other rank."""
        if self._dp_cp is None or all(self._by_size.values()):
            return []
        assert dist.group.WORLD
        created = _created.get(dist.group.WORLD, {}) | _lent.get(dist.group.WORLD, {})
        ranks = dist.get_process_group_ranks(self._dp_cp)
        for size, group in self._by_size.items():
            first = self._dp_cp.rank() // size * size
            self._by_size[size] = group or created.get(tuple(ranks[first : first + size]))
        return sorted(size for size, group in self._by_size.items() if not group)

    def create_if_all_come(self, opening: Meeting) -> None:
        if self.missing_sizes():
            assert dist.group.WORLD
            if Meeting("create groups", waits=opening.is_complete()).all_come(dist.group.WORLD):
                self.create()

    def create(self) -> None:
        """If any is missing, this waits for every rank of the job."""
        sizes = self.missing_sizes()
        if self._dp_cp is None or not sizes:
            return
        ranks = dist.get_process_group_ranks(self._dp_cp)
        lines = [ranks]
        if len(ranks) < dist.get_world_size():
            # Only the first rank of each DP and CP group lists it, which keeps the messages small.
            listed = Message({"ranks": ranks if ranks[0] == dist.get_rank() else []})
            lines = [message.values["ranks"] for message in gather(dist.group.WORLD, listed)]
        for size in sizes:
            members = [line[at : at + size] for line in lines for at in range(0, len(line), size)]
            self._by_size[size] = _create(members)


def reuse(groups: Iterable[ProcessGroup]) -> None:
    """Make no group again that a trainer has. Every rank must pass its own of the same sizes."""
    for group in groups:
        assert dist.group.WORLD
        members = tuple(dist.get_process_group_ranks(group))
        _lent.setdefault(dist.group.WORLD, {})[members] = group


def _job_timeout() -> timedelta:
    """A new group would get the backend's default. Torch has no public way to ask for this one."""
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


def _create(groups: list[list[int]]) -> ProcessGroup:
    """Returns the one that this rank is in.

    Every rank of the job creates every group, in one order. Creating a group among its members
    alone hangs when they do not belong to equally many groups already.
    """
    assert dist.group.WORLD
    created = _created.setdefault(dist.group.WORLD, {})
    for members in sorted(map(tuple, groups)):
        if members not in created:
            created[members] = dist.new_group(list(members), timeout=_job_timeout())
    return next(created[tuple(members)] for members in groups if dist.get_rank() in members)
