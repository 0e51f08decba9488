"""The settings of a Trainer or SFTTrainer under which a plan would silently train wrongly."""

from collections.abc import Collection, Iterator
from typing import Any

from transformers.utils import is_accelerate_available

from packprep.runtime.replay.opening import Setup
from packprep.settings.config import PlanConfig


def argument_conflicts(
    args: Any, batch_sizes: Collection[int], sampling: str = "random"
) -> Iterator[str]:
    """A sentence for each, with its remedy. `batch_sizes` are those that are let through."""
    sizes = "The plan sets a step's size, with --micro-batches or --global-batch-size"
    cases = [
        ("gradient_accumulation_steps", 1, sizes),
        ("auto_find_batch_size", False, sizes),
        ("average_tokens_across_devices", True, "Ranks have unequal numbers of targets"),
        ("label_smoothing_factor", 0, "The smoothed loss misses the last target of a split piece"),
        ("ignore_data_skip", False, "A resumed run would repeat the plan's first steps"),
        ("train_sampling_strategy", sampling, "The plan sets the order"),
        ("packing", False, "The plan is already packed"),
        ("assistant_only_loss", False, "The targets come from the masks in the plan's corpus"),
        ("completion_only_loss", None, "The targets come from the masks in the plan's corpus"),
    ]
    for name, wanted, reason in cases:
        value = getattr(args, name, wanted)
        if value != wanted:
            yield f"{name}={value!r}: {reason}. Set it to {wanted!r}."
    if args.per_device_train_batch_size not in batch_sizes:
        size = args.per_device_train_batch_size
        yield f"per_device_train_batch_size={size}: {sizes}. Set it to 1."
    optimizer = str(getattr(args.optim, "value", args.optim))
    if optimizer.endswith(("lomo", "_layerwise")):
        yield f"optim={optimizer!r} would step after every micro-batch. Use another optimizer."
    if args.n_gpu > 1:
        yield "One process has several GPUs, and a pack cannot be spread over them. Use torchrun."


def trainer_conflicts(trainer: Any, config: PlanConfig) -> Iterator[str]:
    if config.pp > 1 or config.tp > 1:
        yield "The plan has PP or TP, and this adapter runs only DP and CP. Plan without them."
    if config.keep_columns:
        yield (
            f"The plan keeps the column {config.keep_columns[0]}, which the trainer's loss would "
            "ignore. Use batch.extras in a loop of your own, or plan without --keep-column."
        )
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    if parallel and parallel.tp_size > 1:
        yield "parallelism_config has TP, and this adapter runs only DP and CP. Leave it out."
    if trainer.compute_loss_func is not None:
        yield "compute_loss_func does not see the shifted labels. Override compute_loss instead."


def token_mean_conflicts(trainer: Any) -> Iterator[str]:
    if getattr(trainer, "loss_is_scaled_for_ga", None) is False:
        yield "loss_is_scaled_for_ga=False would divide the step's mean once more. Leave it out."
    if not trainer.model_accepts_loss_kwargs:
        yield (
            "The model's forward does not take num_items_in_batch, so its loss would be a mean "
            "over each pack and not over the step. Let it take **kwargs."
        )


def resume_conflicts(accelerator: Any) -> Iterator[str]:
    if accelerator.is_fsdp2 and not is_accelerate_available("1.13.0"):
        yield (
            "Under FSDP2, this release of Accelerate resumes with no error and then trains to "
            "other weights. Upgrade it to 1.13 or later."
        )


def cut_conflicts(setup: Setup) -> Iterator[str]:
    if setup.cp_groups.sizes and setup.options.cp_layout == "whole":
        yield 'With cp_layout="whole", every rank would run its whole pack. Leave it out.'
    elif setup.cp_groups.sizes and setup.job.dp_cp is None:
        yield "CP needs the job's process groups. Leave out the reader's dp_rank= and cp_rank=."
