"""The schedulers of Megatron-Core and verl, run from their unpacked wheels without a GPU stack."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch

from packprep import PlanConfig

_PACKAGES = ["megatron", "megatron.core", "megatron.core.datasets", "verl", "verl.utils"]
_UNUSED = [
    "megatron.core.packed_seq_params",
    "megatron.core.process_groups_config",
    "megatron.core.rerun_state_machine",
    "megatron.core.transformer.multi_token_prediction",
    "verl.protocol",
    "verl.utils.device",
    "verl.utils.tensordict_utils",
]


def add_peers_argument(parser: argparse.ArgumentParser) -> None:
    text = "the folder that megatron-core 0.21.0 and verl 0.9.1 are unpacked in"
    parser.add_argument("--peers", type=Path, required=True, help=text)


def load_peers(folder: Path) -> None:
    """Make the two scheduling modules importable, and nothing that needs CUDA or Ray."""
    for name in [*_PACKAGES, "megatron.core.context_parallel"]:
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    vars(sys.modules["megatron.core.context_parallel"])["get_batches_on_this_cp_rank"] = None
    sys.modules.update({name: MagicMock() for name in _UNUSED})


def megatron(config: PlanConfig) -> Callable[[list[int]], list[list[list[int]]]]:
    """From lengths to each wave's samples on each rank."""
    module = import_module("megatron.core.datasets.data_schedule")
    kind = module.DefaultDynamicCPScheduler if config.dynamic_cp else module.DpBalancedScheduler
    scheduler = kind(
        config.seq_len // config.cp,
        config.cp,
        config.dp,
        config.micro_batch_group,
        pad_sequences=True,
        max_num_seqs=config.max_samples_per_pack,
    )
    return lambda lengths: scheduler.get_groups_and_subsamples(list(enumerate(lengths)))


def verl(config: PlanConfig) -> Callable[[list[int]], list[Any]]:
    """Its partition across ranks, and then one across each rank's micro-batches.

    As in verl, all ranks repeat the second with one more micro-batch while any is over capacity.
    """
    module = import_module("verl.utils.seqlen_balancing")
    partition = module.get_seqlen_balanced_partitions

    def schedule(lengths: list[int]) -> list[Any]:
        work = module.calculate_workload(torch.tensor(lengths)).tolist()
        ranks = partition(work, config.dp, equal_size=True)
        count = max(-(-sum(lengths[i] for i in own) // config.seq_len) for own in ranks)
        while True:
            packs = [
                [own[i] for i in part]
                for own in ranks
                for part in partition([work[i] for i in own], count, equal_size=False)
            ]
            if all(sum(lengths[i] for i in pack) <= config.seq_len for pack in packs):
                return packs
            count += 1

    return schedule
