"""Run code that insists on CUDA on the CPU. Only for a process of its own: nothing is undone."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if "device" in keywords:
            keywords["device"] = _as_cpu(keywords["device"])
        if keywords.get("pin_memory"):
            keywords["pin_memory"] = False
        if function is torch.Tensor.to:
            arguments = tuple(map(_as_cpu, arguments))
        return function(*arguments, **keywords)


def _as_cpu(value):
    names_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if names_cuda or type(value) is int else value


def _for_callers(answer, callers):
    """Only for the trainer. Torch itself must go on knowing that there is no GPU."""
    return lambda: answer if sys._getframe(1).f_globals["__name__"] in callers else type(answer)()


def map_cuda_to_cpu(callers=()):
    """`callers` names the modules that would stop if they were told the truth."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    torch.compiler.set_stance("force_eager")
    _OnCpu().__enter__()
    cuda = torch.cuda
    cuda.is_available = _for_callers(True, callers)
    cuda.device_count = _for_callers(1, callers)
    cuda.current_device = lambda: 0
    for name in "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats":
        setattr(cuda, name, lambda *_, **__: None)
    for name in "Stream", "Event", "current_stream", "default_stream", "nvtx":
        setattr(cuda, name, mock.MagicMock())
    for name in "allocated", "reserved":
        setattr(cuda, f"memory_{name}", lambda *_: 0)
        setattr(cuda, f"max_memory_{name}", lambda *_: 0)
    cuda.is_current_stream_capturing = lambda: False
    cuda.stream = lambda _: nullcontext()
    cuda.get_device_properties = lambda *_: SimpleNamespace(major=8, minor=0, name="cpu")
    # The device's random numbers are a stream of their own, which the tests' models never use.
    generator = torch.Generator()
    cuda.default_generators = [generator]
    cuda.manual_seed = generator.manual_seed
    cuda.get_rng_state = lambda *_, **__: generator.get_state()
    cuda.set_rng_state = lambda state, *_: generator.set_state(state)
    cuda.random.get_rng_state = cuda.get_rng_state
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
