"""torchtitan without CUDA, inside a job that has its process group already."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from support.megatron_on_cpu import Attention
from torch.distributed.fsdp import FSDPModule
from torchtitan.models.common.attention.attention import VarlenInnerAttention
from torchtitan.tools import utils


def _attend(self, q_THK, k_THK, v_THV, *, attention_metadata, **_):
    """Its own kernel needs a GPU and half precision. The bounds are still its own."""
    params = SimpleNamespace(cu_seqlens_q_padded=attention_metadata.cu_seq_q.unique())
    return Attention()(q_THK, k_THK, v_THV, packed_seq_params=params).view_as(q_THK)


def start():
    device = mock.MagicMock()
    device.device_count.return_value = 1
    device.current_device.return_value = 0
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value.total_memory = 2**30
    device.memory_stats.return_value = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan") and "device_type" in vars(module):
            module.device_type = "cpu"
        if name.startswith("torchtitan") and "device_module" in vars(module):
            module.device_module = device
    utils.get_local_device = lambda: torch.device("cpu")
    dist.init_process_group = lambda *_, **__: None
    torch.compiler.set_stance("force_eager")
    VarlenInnerAttention.forward = _attend


def reduce_as_gloo_can(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
