"""Train a Hugging Face model with DPO on a plan of preference pairs, in plain PyTorch.

    torchrun --nproc-per-node 2 examples/dpo.py PLAN MODEL OUTPUT

It needs a plan with --dp 2, which may share prefixes.
"""

import argparse
import os
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from packprep import Batch, PackedReader
from packprep.runtime import samples_stay_apart, use_packed_attention


def load(name: str, device: torch.device) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    use_packed_attention(model.to(device).eval())  # DPO wants no dropout
    if not samples_stay_apart(model):
        raise SystemExit("In this model the samples of a pack see each other.")
    return model


def answer_log_probs(model: Any, batch: Batch) -> torch.Tensor:
    logits = model(**batch.as_hf(labels=False)).logits[0]
    return batch.branch_sums(-cross_entropy(logits, batch.labels, reduction="none"))


def summed_loss(policy: Any, reference: Any, batch: Batch, beta: float) -> torch.Tensor:
    labels = batch.branch_values["label"].tolist() if batch.branch_values else None
    if labels != [1, 0] * len(batch.branch_samples.unique()):
        raise SystemExit("Every sample of the plan must be a pair.")
    with torch.no_grad():
        before = answer_log_probs(reference, batch)
    gains = answer_log_probs(policy, batch) - before
    chosen = gains[batch.branch_indices == 0]
    rejected = gains[batch.branch_indices == 1]
    return -logsigmoid(beta * (chosen - rejected)).sum()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("output", help="a folder for the trained model")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--eps", type=float, default=1e-8, help="AdamW's")
    args = parser.parse_args(argv)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    reference = load(args.model, device)
    policy = DistributedDataParallel(load(args.model, device))
    optimizer = torch.optim.AdamW(policy.parameters(), args.lr, eps=args.eps)

    for step in PackedReader(args.plan, device=device):
        if step.bundles is None:
            raise SystemExit("The plan has no pairs.")
        total = torch.zeros((), device=device)
        for number, batch in enumerate(step, 1):
            with nullcontext() if number == len(step) else policy.no_sync():
                loss = summed_loss(policy, reference, batch, args.beta) / step.bundles
                (loss * dist.get_world_size()).backward()  # DDP takes the mean over ranks
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step.index}: loss {total:.4f}")
    if dist.get_rank() == 0:
        policy.module.save_pretrained(args.output)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
