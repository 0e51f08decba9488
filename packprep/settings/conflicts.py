"""Settings that are valid alone but cannot work together, or would be ignored."""

from collections.abc import Iterator

from packprep.costs.gpus import GPUS
from packprep.settings.flags import flag
from packprep.settings.grid import MAX_SEQ_LEN
from packprep.settings.plan_fields import TRAINING_SETTINGS, PlanFields
from packprep.settings.ramp import ramp_steps
from packprep.settings.scan_config import scan_conflicts

MAX_PACKS_PER_STEP = 2**24


def find_conflicts(config: PlanFields) -> list[str]:
    """A sentence for each, with its remedy."""
    checks = _steps, _pipeline, _blend, _ramp, _trees, _training, scan_conflicts, _idle
    found = [*_sizes(config), *(line for check in checks for line in check(config))]
    return [*found, *image_conflicts(config)] if config.processor else found


def image_conflicts(config: PlanFields) -> Iterator[str]:
    for name in filter(config.is_given, ("cp", "dynamic_cp", "pp")):
        yield f"{flag(name)} would part images from their tokens' rank. Leave it out."
    for name in filter(config.is_given, ("index_only", "lengths", "share_prefixes")):
        yield f"{flag(name)} cannot go with images. Leave it out."
    if config.max_images_per_pack and config.scheduler not in ("balanced", "unpacked"):
        yield f"--scheduler {config.scheduler} knows no --max-images-per-pack. Use balanced."
    has_fixed_steps = config.waves and config.scheduler == "balanced" and not config.deals_images
    if config.max_images_per_pack and has_fixed_steps:
        yield (
            "With a blend, --ramp-up, --after or --no-shuffle, a step's samples are chosen by "
            "their tokens, and might not fit --max-images-per-pack. Pass --global-batch-size."
        )


def _blend(config: PlanFields) -> Iterator[str]:
    if config.total_tokens and config.total_steps:
        yield "--total-tokens and --total-steps both set the run's length. Give one."
    if config.blend_by != "tokens" and not config.weights:
        yield "--blend-by has no effect without --weights. Add them, or leave it out."
    if config.blends and config.epochs > 1:
        yield (
            "--epochs cannot go with --weights or a total, which repeat each source as often as "
            "they need. Set the run's length with --total-tokens or --total-steps."
        )


def _ramp(config: PlanFields) -> Iterator[str]:
    sizes = [size for size, _ in config.ramp]
    full = config.global_batch_size or config.waves
    flag_of_full = "--global-batch-size" if config.global_batch_size else "--micro-batches"
    if max(sizes, default=0) > full:
        yield (
            f"--ramp-up has steps of {max(sizes)}, above {flag_of_full} {full}. Give SIZE:STEPS, "
            f"with each size in the unit of {flag_of_full}."
        )
    elif config.waves and any(size % config.wave_multiple for size in sizes):
        yield (
            f"The sizes in --ramp-up must be multiples of {config.wave_multiple}, which the "
            "pipeline needs. Make them so."
        )
    if config.total_steps and ramp_steps(config.ramp) >= config.total_steps:
        yield "--ramp-up takes all of --total-steps, which count it. Shorten it."


def _trees(config: PlanFields) -> Iterator[str]:
    if config.share_prefixes and (config.cp > 1 or config.dynamic_cp):
        yield (
            "--share-prefixes makes trees, and CP cuts and attends along one unbranched sequence. "
            "Leave one of the two out."
        )


def _training(config: PlanFields) -> Iterator[str]:
    model = config.architecture
    if model is None and not isinstance(config.model, str):  # one on the hub is checked once read
        for name in TRAINING_SETTINGS:
            if getattr(config, name) != getattr(PlanFields, name):
                yield (
                    f"{flag(name)} needs the model's architecture. Give --model its config.json, "
                    f"or leave {flag(name)} out."
                )
    if model and config.ep > 1 and not model.body.expert_weights:
        yield "--ep has no effect on a model without experts. Leave it out."
    if config.ranks % config.ep:
        yield f"--ep {config.ep} does not divide the {config.ranks} DP and CP ranks. Make it do so."
    if config.gpu and config.attention == "flash2" and not GPUS[config.gpu].flash2:
        yield (
            f"packprep has no timings of --attention flash2 on --gpu {config.gpu}. Leave it out, "
            "or measure your device with packprep calibrate --model."
        )


def _sizes(config: PlanFields) -> Iterator[str]:
    empty = [size for size in config.cp_sizes if not config.capacity_for(size)]
    if config.dynamic_cp and config.cp_sizes[:1] != (config.min_cp,):
        yield (
            f"--min-cp {config.min_cp} is not a group size for {config.ranks} ranks. Use a power "
            f"of two that divides {config.ranks}, or {config.ranks}."
        )
    elif empty:
        yield (
            f"--seq-len {config.seq_len} holds no pack: --cp, --sequence-parallel and "
            f"--pad-multiple pad each pack to a multiple of {config.pack_alignment_for(empty[0])}. "
            "Raise --seq-len."
        )
    elif config.longest_piece > config.largest_capacity:
        yield (
            f"--max-sample-len {config.max_sample_len} is more than a pack holds "
            f"({config.largest_capacity:,} tokens). Lower it, or raise --seq-len."
        )
    elif config.longest_piece > MAX_SEQ_LEN:
        yield (
            f"With --dynamic-cp a piece could have {config.longest_piece:,} tokens, and the limit "
            f"is {MAX_SEQ_LEN:,}. Set --max-sample-len to the model's context."
        )
    groups = config.ranks // config.min_cp if config.dynamic_cp else config.dp
    packs = groups * (config.waves or config.wave_multiple)
    if packs > MAX_PACKS_PER_STEP:
        yield (
            f"--dp times --micro-batches is {packs:,} packs a step, and the limit is "
            f"{MAX_PACKS_PER_STEP:,}. Lower one of them."
        )


def _steps(config: PlanFields) -> Iterator[str]:
    if config.global_batch_size and config.micro_batches:
        yield (
            "--micro-batches and --global-batch-size both set the size of a step. Give one: with "
            "--global-batch-size, the planner chooses the number of micro-batches."
        )
    elif config.waves % config.wave_multiple:
        cause = "--micro-batch-group" if config.micro_batch_group else "with --vpp, --pp"
        yield (
            f"--micro-batches {config.waves} is not a multiple of {config.wave_multiple} "
            f"({cause}), which the pipeline needs. Make it one."
        )
    if config.scheduler in ("dp_balanced", "unpacked") and config.dynamic_cp:
        yield (
            f"--scheduler {config.scheduler} has no dynamic CP. Use balanced, or leave "
            "--dynamic-cp out."
        )
    if config.scheduler not in ("balanced", "unpacked") and not config.global_batch_size:
        yield f"--scheduler {config.scheduler} needs --global-batch-size. Set it, or use balanced."


def _pipeline(config: PlanFields) -> Iterator[str]:
    if (config.pp > 1) != (config.sync_point == "pipeline"):
        yield (
            f"--sync {config.sync} does not describe --pp {config.pp}: pipeline is for --pp above "
            "1, and the others for --pp 1. Change one, or leave --sync out."
        )
    if config.vpp > 1 and config.wave_multiple < config.pp:
        yield (
            f"--micro-batch-group {config.micro_batch_group} is below --pp {config.pp}, and an "
            "interleaved pipeline would hang. Raise it, or leave it out."
        )


def _idle(config: PlanFields) -> Iterator[str]:
    """A setting that cannot apply is refused, not ignored."""
    drift_set = config.max_drift != 1
    window_set = config.window is not None
    cases = [
        ("sequence_parallel", config.sequence_parallel and config.tp == 1, "with --tp 1"),
        ("vpp", config.vpp > 1 and config.pp == 1, "with --pp 1"),
        ("min_cp", config.min_cp > 1 and not config.dynamic_cp, "without --dynamic-cp"),
        ("dynamic_cp", config.dynamic_cp and config.ranks == 1, "on one rank"),
        ("after_step", config.after_step is not None and not config.after, "without --after"),
        ("window", window_set and not config.no_shuffle, "without --no-shuffle"),
        ("window", window_set and config.global_batch_size, "with --global-batch-size"),
        ("window", window_set and config.scheduler == "unpacked", "with --scheduler unpacked"),
        ("max_drift", drift_set and config.global_batch_size, "with --global-batch-size"),
        ("max_drift", drift_set and config.no_shuffle, "with --no-shuffle"),
        ("max_drift", drift_set and config.scheduler == "unpacked", "with --scheduler unpacked"),
    ]
    for name, idle, when in cases:
        if idle:
            yield f"{flag(name)} has no effect {when}. Change that, or leave {flag(name)} out."
    need_tokens = {
        "--holdout": config.holdout is not None,
        "--column": config.column is not None,
        "--append-eos": config.append_eos is not None,
        "--eos-id": config.eos_id is not None,
        "--index-only": config.index_only,
        "--tokenizer": config.tokenizer is not None,
        "--keep-column": bool(config.keep_columns),
        "--on-error": config.on_error != "stop",
        "--ignore-key": bool(config.ignore_keys),
        "--quoting": config.quoting != "auto",
        "--bundle-by": config.bundle_by is not None,
        "--share-prefixes": config.share_prefixes,
    }
    for name, given in need_tokens.items():
        if given and config.lengths:
            yield f"{name} needs tokens, and --lengths reads none. Leave one of the two out."
