"""Make a model ready for a plan's packs, and refuse one that would train wrongly on them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from packprep.corpus.samples import IGNORE
from packprep.errors import ConfigError
from packprep.runtime.checks.leaks import logits_for, pack_of, samples_stay_apart
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.checks.untouched import untouched
from packprep.runtime.hf.attention import NAME, takes_packed_attention, use_packed_attention
from packprep.runtime.hf.context_parallel import across_ranks, model_inputs
from packprep.runtime.hf.layers import is_recurrent, separate_layers
from packprep.runtime.hf.trees import RECURRENT, allow_trees, over_trees
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.tree import without_trees

_CUT_ERROR = 0.05  # of the change that earlier tokens make. Half precision stays well below it.
_ROUNDING = 0.02  # of the logits' spread


def adapt(model: torch.nn.Module) -> None:
    """Under any wrapper. A kernel other than sdpa is the user's choice, and stays."""
    inner = inner_model(model)
    if inner is not None:
        if inner.config._attn_implementation == "sdpa" and takes_packed_attention(inner):
            use_packed_attention(inner)
        separate_layers(inner)


def keep_apart(
    model: torch.nn.Module,
    reader: PackedReader,
    device: torch.device,
    forward: Callable[[Batch], torch.Tensor] | None = None,
) -> None:
    """The part of `make_ready` that does not concern the model's own loss."""
    setup = reader.setup
    adapt(model)
    if setup.images:
        from packprep.runtime.hf.images import ready_for_images

        ready_for_images(inner_model(model), setup.images)
    if setup.cp_groups.sizes:
        _allow_cuts(model)
    if setup.has_trees:
        _allow_trees(model)
    if not setup.is_packed or samples_stay_apart(
        model, forward, device=device, trees=setup.has_trees
    ):
        return
    if setup.has_trees and samples_stay_apart(model, forward, device=device):
        raise ConfigError(without_trees("This model fails the check of trees: it"))
    remedy = "" if setup.bundles or setup.images else ", or plan with --scheduler unpacked"
    raise ConfigError(
        "In this model the samples of a pack see each other, so training would be silently "
        f"wrong. Use another attention implementation{remedy}."
    )


def make_ready(model: torch.nn.Module, reader: PackedReader, device: torch.device) -> None:
    """Every rank calls this, with its outermost wrapper."""
    keep_apart(model, reader, device)
    is_cut = bool(reader.setup.cp_groups.sizes)
    needs_shift = is_cut or reader.config.overlong in ("split", "truncate")
    with untouched(model, device):
        refuse(_loss_conflicts(model, device, needs_shift))
        if not counts_from_zero(model, device):
            raise ConfigError(
                "This model does not count positions from 0, as a plan does. So a sample would "
                "get other outputs than it gets alone. Use another model."
            )
        if is_cut:
            _check_cut(model, reader, device)


def inner_model(model: torch.nn.Module) -> Any:
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)


def counts_from_zero(model: Any, device: torch.device) -> bool:
    """RoBERTa and its kin count from their padding token's id, unless they are given positions."""
    inner = inner_model(model)
    parts = inner.modules() if inner is not None else ()
    if not any(hasattr(part, "position_embeddings") for part in parts):
        return True
    tokens = torch.zeros(4, dtype=torch.int64)
    given = logits_for(model, pack_of([tokens], device).as_hf())
    own = logits_for(model, pack_of([tokens], device).as_hf() | {"position_ids": None})
    return bool(torch.allclose(given, own, rtol=0, atol=_ROUNDING * float(own.std())))


def _allow_cuts(model: torch.nn.Module) -> None:
    if any(map(is_recurrent, model.modules())):
        raise ConfigError("This model's recurrent layers cannot be cut for CP. Plan without CP.")
    inner = inner_model(model)
    name = inner.config._attn_implementation if inner is not None else "its own"
    if name == NAME:
        return
    if "flash" not in name:
        raise ConfigError(
            f"CP needs sdpa or FlashAttention, and the model uses {name}. Change that."
        )
    ALL_ATTENTION_FUNCTIONS[name] = across_ranks(ALL_ATTENTION_FUNCTIONS[name])


def _allow_trees(model: torch.nn.Module) -> None:
    if any(map(is_recurrent, model.modules())):
        raise ConfigError(without_trees(RECURRENT))
    inner = inner_model(model)
    name = inner.config._attn_implementation if inner is not None else "its own"
    if name != NAME and "flash" not in name:
        raise ConfigError(without_trees(f"Unlike sdpa and FlashAttention, {name} attention"))
    if name != NAME:
        ALL_ATTENTION_FUNCTIONS[name] = over_trees(ALL_ATTENTION_FUNCTIONS[name])
    allow_trees(inner)


def _loss_conflicts(model: Any, device: torch.device, needs_shift: bool) -> Iterator[str]:
    """Some releases have models that take these two arguments and then ignore them."""
    tokens = torch.tensor([0, 1, 1, 0])
    batch = replace(pack_of([tokens], device), labels=tokens.roll(-1).to(device), is_packed=False)
    inputs = batch.as_hf()

    def loss_with(**changes: Any) -> float:
        output = model(**inputs | changes)
        return float(output["loss"] if isinstance(output, dict) else output[0])

    loss = loss_with()
    remedy = "Upgrade transformers, or train the model's language model alone."
    if loss_with(num_items_in_batch=2) == loss:
        yield (
            "The model's loss ignores num_items_in_batch, so it would be a mean over each pack "
            f"and not over the step. {remedy}"
        )
    fewer = inputs["shift_labels"].clone()
    fewer[0, -1] = IGNORE
    if loss_with(shift_labels=fewer) == loss and needs_shift:
        yield (
            "The model's loss ignores shift_labels, so it would miss targets wherever a sample is "
            f"split or cut. {remedy}"
        )


def _check_cut(model: Any, reader: PackedReader, device: torch.device) -> None:
    """A tiny pack, cut across the largest CP group, must give the outputs that it gives whole."""
    size = max(reader.setup.cp_groups.sizes)
    group = reader.setup.cp_groups.of_size(size)
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randint(2, (count * size,), generator=generator) for count in (5, 3)]
    whole = pack_of(samples, device)
    own = torch.arange(len(whole.tokens), device=device).chunk(size)[group.rank()]
    names = "tokens", "labels", "position_ids", "piece_ids"
    slots = {name: getattr(whole, name)[own] for name in names}
    cut = replace(whole, **slots, cp_size=size, cp_group=group, cp_layout="contiguous")
    alone = pack_of(whole.tokens.cpu().split(1), device)
    found, wanted, without_context = (
        logits_for(model, model_inputs(batch))[0].float() for batch in (cut, whole, alone)
    )
    context = (without_context - wanted).abs().mean()

    def verdict() -> dict[str, Any]:
        if (found - wanted[own]).abs().mean() > _CUT_ERROR * context:
            raise ConfigError(
                "This model gives other outputs when a pack is cut for CP: some layer mixes tokens "
                "outside its attention function. Plan without CP."
            )
        return {}

    reader.setup.job.agree(verdict)
