"""The options that commands share, and help in sections."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from packprep.costs.training import AttentionKernel, GpuName, Kernels, Sharding
from packprep.errors import ConfigError
from packprep.settings.config import PlanConfig
from packprep.settings.counts import parse_count, thousands_ambiguity
from packprep.settings.flags import REPEATED, flag
from packprep.settings.grid import Sync
from packprep.settings.layers import Settings, override
from packprep.settings.plan_fields import BlendBy, LossMean, Overlong
from packprep.settings.presets import read_preset
from packprep.settings.scan_config import IdType, OnError, Quoting, Targets, Turns
from packprep.settings.settings_file import read_settings, setting_name

if TYPE_CHECKING:
    from concurrent.futures import Executor

Decorator = Callable[[Any], Any]


class Count(click.ParamType):
    name = "count"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        count = parse_count(str(value))
        if count is None:
            problem = f"{value!r} is not a whole number, such as 5000, 500M or 1.5T."
            self.fail(thousands_ambiguity(str(value)) or problem, param, ctx)
        return count


class Length(click.ParamType):
    """A number of tokens that need not be whole."""

    name = "float"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        ambiguity = thousands_ambiguity(str(value))
        if ambiguity:
            self.fail(ambiguity, param, ctx)
        return float(click.FLOAT.convert(value, param, ctx))


class Holdout(click.ParamType):
    name = "count|share"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        text: Any = str(value).strip()
        if text.endswith("%"):
            share = click.FloatRange(0, 100, max_open=True).convert(text[:-1], param, ctx)
            return float(share) / 100
        if text.startswith(("0.", ".")):
            return float(click.FLOAT.convert(text, param, ctx))
        return parse_count(text) or Length().convert(text, param, ctx)


class Numbers(click.ParamType):
    """Several, with commas between them."""

    def __init__(self, kind: click.ParamType, name: str) -> None:
        self.kind = kind
        self.name = name

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        return tuple(self.kind.convert(word, param, ctx) for word in value.split(","))


# For each field of `PlanConfig`: its type, its help and, if the default is unset, what that means.
SECTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    "Packs": {
        "seq_len": (int, "The tokens that a pack holds, across its CP ranks.", "none; give one"),
        "max_seqlen_per_dp_cp_rank": (int, "Instead of --seq-len: seq-len / cp.", "none"),
        "pad_multiple": (int, "Pad each rank's share of a pack to a multiple of this, for FP8."),
        "max_samples_per_pack": (int, "The most pieces in one pack.", "no limit"),
        "max_sample_len": (int, "The model's context; --overlong acts beyond it.", "a whole pack"),
        "overlong": (Overlong, "What to do with a longer sample."),
    },
    "Layout": {
        "dp": (int, "Data-parallel size."),
        "cp": (int, "Context-parallel size."),
        "tp": (int, "Tensor-parallel size."),
        "pp": (int, "Pipeline stages."),
        "vpp": (int, "Virtual stages on each, in an interleaved pipeline."),
        "dynamic_cp": (bool, "Give each pack its own CP size, up to all DP and CP ranks."),
        "min_cp": (int, "The smallest CP size under --dynamic-cp."),
        "sequence_parallel": (bool, "Also align each piece to --tp."),
        "sync": (
            Sync,
            "Where ranks wait for each other: FSDP after each micro-batch, DDP after each step.",
            "pipeline with --pp, else micro-batch",
        ),
    },
    "Steps": {
        "micro_batches": (int, "Packs that each rank runs in a step.", "4"),
        "global_batch_size": (int, "Instead: the samples in a step.", "a budget of tokens"),
        "micro_batch_group": (
            int,
            "A step's micro-batches are a multiple of this.",
            "--pp with --vpp, else 1",
        ),
        "scheduler": (str, "balanced, dp_balanced (Megatron-LM's) or unpacked."),
        "max_drift": (float, "How far steps may stray from the corpus's mix; a shuffle has 1."),
        "no_shuffle": (bool, "Keep the corpus's order."),
        "window": (int, "With --no-shuffle, the steps that a sample may move.", "8"),
        "epochs": (int, "Passes over the corpus, each with a new shuffle."),
        "seed": (int, "The shuffle's seed."),
    },
    "Blend": {
        "weights": (
            Numbers(click.FLOAT, "w1,w2,..."),
            "One weight for each CORPUS argument, such as 3,1.",
            "each source's size",
        ),
        "blend_by": (BlendBy, "What the weights are shares of."),
        "total_tokens": (Count(), "The run's length, such as 10B; sources repeat.", "no total"),
        "total_steps": (Count(), "Instead: the run's length in steps.", "no total"),
    },
    "Run": {
        "after": (str, "Continue the run that trained on this plan.", "none"),
        "after_step": (int, "The number of that plan's steps that were trained.", "all"),
        "holdout": (Holdout(), "Samples for PLAN/holdout: a count, or a share.", "none"),
        "ramp_up": (str, "Smaller first steps, as SIZE:STEPS, such as 1:100,2:50.", "none"),
        "loss_mean": (LossMean, "Whether each target or each sample counts equally."),
    },
    "Bundles": {
        "bundle_by": (str, "Rows with the same value in this column share a pack.", "none"),
        "turns": (Turns, "A chat's answers: each as a branch, the last, or all at once.", "all"),
        "share_prefixes": (bool, "Store and compute a bundle's common prefixes once."),
    },
    "Images": {
        "processor": (str, "Read text with images: a hub name or a folder.", "none"),
        "image_root": (str, "The folder that images' paths start from.", "each file's own"),
        "min_pixels": (Count(), "Qwen scales a smaller image up to this.", "the processor's"),
        "max_pixels": (Count(), "Qwen scales a larger image down to this.", "the processor's"),
        "max_images_per_pack": (int, "Bounds the encoder's memory.", "no limit"),
        "encoder_scale": (float, "A factor on the encoder's cost: 0.33 if it is frozen.", "1"),
    },
    "Model": {
        "model": (str, "A config.json, its folder, a hub name or a cost file.", "none"),
        "gpu": (GpuName, "Predict hours and memory on this GPU.", "none; an H100's ratios"),
        "sharding": (Sharding, "What DP and CP ranks share.", "fsdp; ddp or zero1 by --sync"),
        "ep": (int, "Expert-parallel size, among the DP and CP ranks."),
        "recompute": (bool, "Each layer keeps only its input, and runs forward twice."),
        "lora_rank": (int, "Train adapters of this rank, with the weights frozen.", "no LoRA"),
        "kernels": (Kernels, "Outside attention: plain PyTorch, or compiled or fused."),
        "attention": (AttentionKernel, "The GPU's fastest kernel, or FlashAttention 2."),
    },
    "Costs, which win over the model's": {
        "crossover": (Length(), "The length at which attention costs as much as all else."),
        "launch_cost": (float, "The fixed cost of a micro-batch, in tokens."),
        "cp_exchange": (float, "The cost of passing a token to the next CP rank, in tokens."),
        "output_share": (float, "The share of a token's cost that only the last stage has."),
    },
    "Corpus": {
        "column": (str, "The column of token ids, or of text.", "found by its name"),
        "append_eos": (int, "Add this token id to samples that do not end in it.", "add none"),
        "eos_id": (int, "Read flat .npy and .bin arrays, whose samples end at this id.", "none"),
        "id_type": (IdType, "The type of a flat array's ids.", "its header's"),
        "keep_columns": (str, "Carry this per-token column to the reader; repeatable.", "none"),
        "tokenizer": (str, "Tokenize text or chats with it: a hub name or a folder.", "none"),
        "chat_template": (str, "A Jinja file, or its text.", "the tokenizer's"),
        "trust_remote_code": (bool, "Let the tokenizer run code that comes with it."),
        "reference_tokenizer": (bool, "Do without the fast engine, which gives the same ids."),
        "targets": (Targets, "Which tokens of a chat, or of a prompt and its reply, are learned."),
        "on_error": (OnError, "At a bad row: stop, or skip it and list it in a file."),
        "ignore_keys": (str, "Read rows and turns as if they lacked this key; repeatable.", "none"),
        "quoting": (Quoting, "Whether quotes in a table enclose cells (csv) or are text (none)."),
        "lengths": (bool, "CORPUS holds only lengths, and the plan gets no tokens."),
        "index_only": (bool, "Write no tokens, and replay from the corpus."),
    },
}
SETTINGS = [name for section in SECTIONS.values() for name in section]


class Sectioned(click.Command):
    """Its help lists its own options, and then the settings under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        every = {option.name: option.get_help_record(ctx) for option in options}
        records = {name: record for name, record in every.items() if record}
        sections = {
            heading: [records.pop(name) for name in names if name in records]
            for heading, names in SECTIONS.items()
        }
        for heading, rows in {"Options": list(records.values()), **sections}.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


@dataclass(frozen=True)
class Given:
    """A command's settings, and where they came from."""

    files: list[str]  # the words that named a preset and a file
    filed: Settings  # what those hold
    typed: Settings
    unset: Collection[str]

    @property
    def settings(self) -> dict[str, Any]:
        kept = {name: value for name, value in self.filed.items() if name not in self.unset}
        return override(kept, self.typed)

    @property
    def untyped(self) -> Collection[str]:
        return self.filed.keys() - self.typed.keys()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """An error names flags, which the user may never have typed."""
        try:
            yield
        except ConfigError as error:
            if not self.files:
                raise
            raise ConfigError(
                f"{error}\nSome settings come from {' '.join(self.files)}. A flag overrides one, "
                "and --unset NAME leaves it out."
            ) from None


def setting_options(names: Collection[str]) -> Decorator:
    """Options for these settings and for files of settings. The command gets them as `given`."""

    def decorate(command: Callable[..., None]) -> Any:
        @wraps(command)
        def gathered(preset: str | None, config: str | None, unset: list[str], **rest: Any) -> None:
            origin = click.get_current_context().get_parameter_source
            values = {name: rest.pop(name) for name in names}
            typed = {n: v for n, v in values.items() if origin(n) is ParameterSource.COMMANDLINE}
            command(given=_gather(preset, config, unset, typed), **rest)

        rows = {name: row for section in SECTIONS.values() for name, row in section.items()}
        options = [*_FILE_OPTIONS, *(_option(n, *row) for n, row in rows.items() if n in names)]
        for option in reversed(options):
            gathered = option(gathered)
        return gathered

    return decorate


def _gather(preset: str | None, config: str | None, unset: list[str], typed: Settings) -> Given:
    files: list[str] = []
    filed: Settings = {}
    if preset is not None:
        files += ["--preset", preset]
        filed = read_preset(preset)
    if config is not None:
        files += ["--config", config]
        filed = override(filed, read_settings(config))
    if unset and not files:
        raise ConfigError("--unset has no effect without --config or --preset. Leave it out.")
    try:
        return Given(files, filed, typed, {setting_name(key) for key in unset})
    except ConfigError as error:
        raise ConfigError(f"--unset: {error}") from None


def _option(name: str, kind: Any, text: str, unset: str | None = None) -> Decorator:
    return click.option(
        flag(name),
        name,
        type=click.Choice(get_args(kind), case_sensitive=name != "gpu") if get_args(kind) else kind,
        is_flag=kind is bool,
        multiple=name in REPEATED,
        default=getattr(PlanConfig, name, None),
        show_default=unset or True,
        help=text,
    )


_FILE_OPTIONS = [
    click.option(
        "--preset", metavar="NAME", show_default="none", help="Settings from packprep presets."
    ),
    click.option(
        "--config",
        metavar="FILE",
        show_default="none",
        help="Settings in TOML. They override the preset's, and flags override both.",
    ),
    click.option(
        "--unset",
        metavar="NAME",
        multiple=True,
        show_default="none",
        help="Leave out a setting of the preset or the file; repeatable.",
    ),
]
workers_option = click.option(
    "--workers", type=int, show_default="the cores, up to 16", help="Threads or processes to use."
)
json_option = click.option(
    "--json", "json_output", is_flag=True, help="Print every figure as JSON."
)
moved_corpus_option = click.option(
    "--corpus",
    multiple=True,
    show_default="where it was",
    help="Where an index-only plan's corpus is now. Repeat it for several paths.",
)
cluster_option = click.option(
    "--cluster",
    metavar="ADDRESS",
    show_default="this machine",
    help="Run on a Dask cluster: its scheduler's address, or its scheduler file.",
)


def executor_at(address: str | None) -> AbstractContextManager["Executor | None"]:
    if address is None:
        return nullcontext()
    from packprep.tasks.cluster import connect

    return connect(address)
