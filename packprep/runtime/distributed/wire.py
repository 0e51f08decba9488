"""The only place that issues a step's collectives. A group of None is this rank alone.

Everything travels as integers, on the device that the group's backend needs.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from packprep.runtime.distributed.messages import Message, attempt

_given_devices: dict[str, torch.device] = {}  # by type


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def message_of(work: Callable[[], Message]) -> Message:
    """The message that `work` makes, or else one that carries its error."""
    result = attempt(work)
    return Message.failure(result, global_rank()) if isinstance(result, Exception) else result


def gather(group: ProcessGroup | None, message: Message) -> list[Message]:
    """Every rank's message, in two collectives."""
    if group is None:
        return [message]
    data = message.encode()
    sizes = all_gather(group, np.array([len(data)])).ravel()
    rows = all_gather(group, np.pad(data, (0, sizes.max() - len(data))))
    messages = [Message.decode(row[:size]) for row, size in zip(rows, sizes, strict=True)]
    if message.error:
        messages[dist.get_rank(group)] = message  # it has the traceback
    return messages


def share_failure(group: ProcessGroup | None, message: Message) -> Message:
    """This message, or the first that has an error. One small collective, unless a rank failed."""
    if not all_gather(group, np.array([message.error is not None], np.uint8)).any():
        return message
    errors = gather(group, Message(error=message.error))
    return next(other for other in errors if other.error)


def broadcast(group: ProcessGroup | None, message: Message | None) -> Message:
    """The first rank's message, in two collectives. The others pass None."""
    if group is None:
        assert message
        return message
    first = dist.get_global_rank(group, 0)
    data = torch.from_numpy(message.encode() if message else np.empty(0, np.uint8))
    size = torch.tensor([len(data)], device=_device(group))
    dist.broadcast(size, first, group)
    data = data.to(size.device) if message else size.new_empty(int(size), dtype=torch.uint8)
    dist.broadcast(data, first, group)
    return message or Message.decode(data.cpu().numpy())


def all_gather(group: ProcessGroup | None, array: np.ndarray) -> np.ndarray:
    """Arrays of one shape, stacked."""
    if group is None:
        return array[None]
    outgoing = torch.from_numpy(array).to(_device(group))
    every = outgoing.new_empty((dist.get_world_size(group), *outgoing.shape))
    dist.all_gather(list(every.unbind()), outgoing, group)
    return every.cpu().numpy()


def all_to_all(
    group: ProcessGroup | None, rows: np.ndarray, sent: np.ndarray, received: np.ndarray
) -> np.ndarray:
    """Send `sent[r]` of the rows to each rank r in turn, and get `received[r]` from it."""
    if group is None:
        return rows
    outgoing = torch.from_numpy(rows).to(_device(group))
    result = outgoing.new_empty((int(received.sum()), *outgoing.shape[1:]))
    dist.all_to_all_single(result, outgoing, received.tolist(), sent.tolist(), group)
    return result.cpu().numpy()


def use_device(device: torch.device) -> None:
    """This process's device, for the groups that are bound to none."""
    _given_devices[device.type] = device


def _device(group: ProcessGroup) -> torch.device:
    """The CPU where the backend allows it, as that costs no device sync.

    The current device is the last choice: it is GPU 0 in every process that has not set it.
    """
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    for holder in group, dist.group.WORLD:
        bound = getattr(holder, "bound_device_id", None)
        if bound is not None:
            return bound
    if kinds[0] in _given_devices:
        return _given_devices[kinds[0]]
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
