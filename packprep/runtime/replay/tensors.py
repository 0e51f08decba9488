"""A step's columns as tensors. Each column is pinned and copied once, and batches are its views."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packprep.errors import ConfigError
from packprep.runtime.distributed import wire
from packprep.runtime.replay.share import Columns

Device = torch.device | str | int | None  # as a user gives it


@dataclass(frozen=True)
class Staged:
    """On the host, until the trainer takes the step."""

    columns: dict[str, tuple[torch.Tensor, list[int]]]
    device: torch.device
    on_host: bool

    def by_batch(self) -> list[dict[str, Any]]:
        """This starts the copies, on the caller's stream, and does not wait for them."""
        parts = []
        for values, sizes in self.columns.values():
            if not self.on_host:
                values = to_device(values, self.device)
            parts.append(values.split_with_sizes(sizes) if len(sizes) != 1 else (values,))
        return [dict(zip(self.columns, batch, strict=True)) for batch in zip(*parts, strict=True)]


def stage(columns: Columns, device: torch.device) -> Staged:
    tensors = {
        name: (torch.from_numpy(array) if isinstance(array, np.ndarray) else array, sizes)
        for name, (array, sizes) in columns.items()
    }
    return Staged(tensors, device, device.type == "cpu")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only a copy to a CUDA device is left to run: on MPS, it could read memory that was freed.

    Pinning happens here, and not in the thread that prefetches. A capture of a CUDA graph fails
    if any thread pins, and only the thread that captures can tell that it does.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    with torch.cuda.device(device):  # or pinning would open a context on GPU 0
        if not torch.cuda.is_current_stream_capturing():
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def find_device(given: Device) -> torch.device:
    try:
        device = torch.device("cpu" if given is None else given)
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ConfigError(
            f"device={given!r} cannot be used: {error}. Pass a device that this process has."
        ) from None


def use_given_device(given: Device) -> None:
    """Before the first collective. A bad one is reported later, when all ranks can hear of it."""
    if given is not None:
        with suppress(ConfigError):
            wire.use_device(find_device(given))
