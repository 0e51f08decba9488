"""Train a Llama-style Hugging Face model on a plan, with DDP, FSDP2 or a two-stage pipeline.

    torchrun --nproc-per-node 2 examples/train.py PLAN MODEL --parallel ddp

DDP and FSDP2 need a plan with --dp 2, and the pipeline one with --pp 2.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from packprep import PackedReader, ParallelGroups, Step
from packprep.runtime import samples_stay_apart, use_packed_attention

Backward = Callable[[Step], torch.Tensor]  # fills the gradients, and gives this rank's loss


def data_parallel(model: Any, sharded: bool) -> Backward:
    if sharded:
        for module in *model.model.layers, model:
            fully_shard(module)
    wrapped = model if sharded else DistributedDataParallel(model)

    def backward(step: Step) -> torch.Tensor:
        losses = []
        for number, batch in enumerate(step, 1):
            if batch.branch_values:
                raise SystemExit("The plan's answers have labels or rewards. See examples/dpo.py.")
            with nullcontext() if sharded or number == len(step) else wrapped.no_sync():
                loss = wrapped(**batch.as_hf()).loss * step.loss_scale
                loss.backward()
            losses.append(loss.detach() / dist.get_world_size())
        return torch.stack(losses).sum()

    return backward


class Skip(torch.nn.Module):
    def forward(self, hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return hidden


class Half(torch.nn.Module):
    """One stage of the model, whose other parts it takes out."""

    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        self.model = model
        self.first = first
        layers = model.model.layers
        for number in range(len(layers)):
            if (number < len(layers) // 2) != first:
                layers[number] = Skip()
        if first:
            model.model.norm = model.lm_head = Skip()
        else:
            model.model.embed_tokens = None

    def forward(self, x: torch.Tensor, positions: torch.Tensor, sums: torch.Tensor) -> Any:
        given = {"input_ids" if self.first else "inputs_embeds": x}
        output = self.model(**given, position_ids=positions, cu_seq_lens_q=sums[0], use_cache=False)
        return output.logits


def pipeline(model: Any, device: torch.device) -> Backward:
    if model.config.tie_word_embeddings:
        raise SystemExit("The two stages would train separate copies of the tied embeddings.")
    first = dist.get_rank() == 0
    half = Half(model, first)

    def summed_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits[0].float(), labels[0], reduction="sum")

    @cache
    def schedule(count: int) -> Any:
        stage = PipelineStage(half, dist.get_rank(), 2, device)
        kind = Schedule1F1B if count > 1 else ScheduleGPipe
        return kind(stage, count, summed_loss, scale_grads=False)

    def backward(step: Step) -> torch.Tensor:
        if step[0].loss_weights is not step[0].loss_mask or step.bundles is not None:
            raise SystemExit("The plan has loss weights or bundles, and this pipeline knows none.")
        names = "tokens", "labels", "position_ids", "cu_seqlens_padded"
        tokens, labels, positions, sums = (torch.stack([vars(b)[n] for b in step]) for n in names)
        losses = [torch.zeros((), device=device)] if first else []
        if first:
            schedule(len(step)).step(tokens, positions=positions, sums=sums)
        else:
            schedule(len(step)).step(target=labels, losses=losses, positions=positions, sums=sums)
        for parameter in model.parameters():
            parameter.grad *= step.loss_scale
        return torch.stack(losses).detach().sum() * step.loss_scale

    return backward


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "pipeline"], default="ddp")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--eps", type=float, default=1e-8, help="AdamW's")
    parser.add_argument("--steps", type=int, help="stop after this many steps of the plan")
    parser.add_argument("--checkpoint", default="checkpoint", help="resumed from, and saved to")
    args = parser.parse_args(argv)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    use_packed_attention(model.to(device).train())
    if not samples_stay_apart(model):
        raise SystemExit("In this model the samples of a pack see each other.")

    if args.parallel == "pipeline":
        groups = ParallelGroups(pp=dist.group.WORLD)
        reader = PackedReader(args.plan, groups=groups, fixed_shapes=True, device=device)
        backward = pipeline(model, device)
    else:
        reader = PackedReader(args.plan, device=device)
        backward = data_parallel(model, args.parallel == "fsdp")
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, eps=args.eps)

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        stage = dist.get_rank() if args.parallel == "pipeline" else 0
        return {"model": weights, f"optimizer{stage}": moments, "reader": reader}

    if os.path.exists(args.checkpoint):
        saved = state()
        dcp.load(saved, checkpoint_id=args.checkpoint)
        weights, moments, _ = saved.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    done = reader.state_dict()["step"]
    for step in islice(reader, None if args.steps is None else max(args.steps - done, 0)):
        loss = backward(step)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {step.index}: loss {loss:.4f}")
    dcp.save(state(), checkpoint_id=args.checkpoint)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
