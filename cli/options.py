"""The options that `plan`, `scan` and `compare` share, and help in sections."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, get_args

import click

from packprep.config import BlendBy, Overlong, PlanConfig, Sync
from packprep.conflicts import flag
from packprep.counts import parse_count
from packprep.scan_config import OnError, Targets

if TYPE_CHECKING:
    from concurrent.futures import Executor

Decorator = Callable[[Any], Any]

SCHEDULERS = "balanced", "dp_balanced", "unpacked"


class Count(click.ParamType):
    name = "count"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        if (count := parse_count(str(value))) is None:
            self.fail(f"{value!r} is not a whole number, such as 5000, 500M or 1.5T.", param, ctx)
        return count


class Numbers(click.ParamType):
    """Several, with commas between them."""

    def __init__(self, kind: click.ParamType, name: str) -> None:
        self.kind, self.name = kind, name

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
        "scheduler": (click.Choice(SCHEDULERS), "Ours, Megatron-LM's, or one sample a pack."),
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
    "Costs": {
        "crossover": (float, "The length at which attention costs as much as all else."),
        "model": (str, "Instead: a config.json, its folder, a hub name or a cost file.", "none"),
        "launch_cost": (float, "The fixed cost of a micro-batch, in tokens."),
        "cp_exchange": (float, "The cost of passing a token to the next CP rank, in tokens."),
    },
    "Corpus": {
        "column": (str, "The column of token ids, or of text.", "found by its name"),
        "append_eos": (int, "Add this token id to samples that do not end in it.", "add none"),
        "keep_columns": (str, "Carry this per-token column to the reader; repeatable.", "none"),
        "tokenizer": (str, "Tokenize text or chats with it: a hub name or a folder.", "none"),
        "chat_template": (str, "A Jinja file, or its text.", "the tokenizer's"),
        "trust_remote_code": (bool, "Let the tokenizer run code that comes with it."),
        "targets": (Targets, "Which tokens of a chat, or of a prompt and its reply, are learned."),
        "on_error": (OnError, "At a bad row: stop, or skip it and list it in a file."),
        "lengths": (bool, "CORPUS holds only lengths, and the plan gets no tokens."),
        "index_only": (bool, "Write no tokens, and replay from the corpus."),
    },
}
SETTINGS = [name for section in SECTIONS.values() for name in section]


class Sectioned(click.Command):
    """Its help lists its own options, and then the settings under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        records = {option.name: row for option in options if (row := option.get_help_record(ctx))}
        sections = {
            heading: [records.pop(name) for name in names if name in records]
            for heading, names in SECTIONS.items()
        }
        for heading, rows in {"Options": list(records.values()), **sections}.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def setting_options(names: Collection[str]) -> Decorator:
    """An option for each of these fields of `PlanConfig`, with that field's default."""

    def decorate(command: Any) -> Any:
        for section in reversed(SECTIONS.values()):
            for name in reversed(section):
                if name in names:
                    command = _option(name, *section[name])(command)
        return command

    return decorate


def _option(name: str, kind: Any, text: str, unset: str | None = None) -> Decorator:
    return click.option(
        flag(name),
        name,
        type=click.Choice(get_args(kind)) if get_args(kind) else kind,
        is_flag=kind is bool,
        multiple=name == "keep_columns",
        default=getattr(PlanConfig, name, None),
        show_default=unset or True,
        help=text,
    )


workers_option = click.option(
    "--workers", type=int, show_default="the cores, up to 16", help="Threads to use."
)
cluster_option = click.option(
    "--cluster",
    metavar="ADDRESS",
    show_default="this machine",
    help="Run on the Dask cluster whose scheduler is at this address.",
)


def executor_at(address: str | None) -> AbstractContextManager["Executor | None"]:
    if address is None:
        return nullcontext()
    from packprep.cluster import connect

    return connect(address)
