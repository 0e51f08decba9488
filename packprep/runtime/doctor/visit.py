"""Run every check on every rank, and join what the ranks found."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import timedelta
from functools import partial
from importlib import metadata

import torch
import torch.distributed as dist

from packprep import __version__
from packprep.errors import ConfigError
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import job_size
from packprep.runtime.doctor import attention, reading
from packprep.runtime.doctor.findings import Check, Finding, joined
from packprep.runtime.replay.tensors import find_device

_LIBRARIES = "torch", "transformers", "flash-attn", "transformer-engine", "megatron-core"
_COLLECTIVE_TIMEOUT = timedelta(seconds=60)
_RANK_TIMEOUT = timedelta(seconds=600)  # for the slowest rank to end a check
_LAUNCH_VARIABLES = "RANK", "MASTER_ADDR", "MASTER_PORT"


@dataclass(frozen=True, kw_only=True)
class Request:
    plan: str | None
    corpus: tuple[str, ...]
    model: str | None
    kernels: tuple[str, ...]
    device: str | None
    backend: str | None


class Visit:
    """Findings travel through the job's key-value store, since its collectives are on trial."""

    def __init__(self, request: Request, make_plan: Callable[..., object]) -> None:
        self._request = request
        self._make_plan = make_plan
        self._device = _own_device(request.device)
        self._kernels = attention.checks(request.kernels, request.model, self._device)
        self.rank = 0
        self._ranks = 1
        self._store: dist.Store | None = None
        if (job_size() or 1) > 1:
            _require_launcher()
            found = next(dist.rendezvous("env://", timeout=_RANK_TIMEOUT))
            self._store, self.rank, self._ranks = found

    def findings(self) -> Iterator[tuple[str, Finding]]:
        request = self._request
        yield self._run("versions", _versions, must_agree=True)
        yield self._run("device", self._describe_device)
        read = partial(reading.read_plan, request.plan, request.corpus, self.rank)
        yield self._run("plan", read, must_agree=True)
        for name, check in self._kernels.items():
            yield self._run(name, check)
        yield from self._collectives()

    def close(self) -> None:
        """Rank 0 may hold the store, so it leaves last."""
        if self._store is not None:
            self._store.set(f"done/{self.rank}", "")
            if self.rank == 0:
                self._store.wait([f"done/{rank}" for rank in range(self._ranks)])
        if wire.is_distributed():
            dist.destroy_process_group()

    def _collectives(self) -> Iterator[tuple[str, Finding]]:
        obstacle = "one process; run it under torchrun" if self._store is None else None
        checks = {"backend": self._connect} | reading.ways(self._make_plan, self._device)
        for name, check in checks.items():
            finding = Finding("not run", obstacle) if obstacle else self._run(name, check)[1]
            if finding.result == "FAILED":  # the ranks may now be out of step
                obstacle = f"{name} failed"
            yield name, finding

    def _run(self, name: str, check: Check, must_agree: bool = False) -> tuple[str, Finding]:
        finding = Finding.of(check)
        if self._store is None:
            return name, finding
        self._store.set(f"{name}/{self.rank}", json.dumps(astuple(finding)))
        texts = (self._store.get(f"{name}/{rank}") for rank in range(self._ranks))
        return name, joined([Finding(*json.loads(text)) for text in texts], must_agree)

    def _describe_device(self) -> str:
        device = self._device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return f"{self._ranks} x {name}, {platform.system()} {platform.machine()}"

    def _connect(self) -> str:
        assert self._store is not None
        backend = self._request.backend or ("nccl" if self._device.type == "cuda" else "gloo")
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("collectives", self._store),
            rank=self.rank,
            world_size=self._ranks,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        wire.use_device(self._device)
        return f"{backend}: {reading.count_ranks()}"


def _own_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and torch.cuda.device_count() > 1:
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _require_launcher() -> None:
    missing = [name for name in _LAUNCH_VARIABLES if name not in os.environ]
    if missing:
        raise ConfigError(f"WORLD_SIZE is set, but {missing[0]} is not. Start this with torchrun.")


def _versions() -> str:
    versions = [f"packprep {__version__}", f"Python {platform.python_version()}"]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return ", ".join(versions)
