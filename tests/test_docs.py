"""The README and docs/ are true: their examples run, and what they name exists."""

import ast
import contextlib
import dataclasses
import doctest
import inspect
import itertools
import pkgutil
import random
import re
import runpy
import shutil
import socket
import sys
import tomllib
from pathlib import Path

import click
import pytest
import torch
from mkdocs.commands.build import build
from mkdocs.config import load_config
from packprep.cli import main
from support import ROOT
from support.corpora import write_jsonl
from support.hf_models import tiny
from support.manual import PAGES, Example, anchors, examples, flags, links, prose, quoted, shows
from support.megatron_setup import online_config, sample
from transformers import Trainer

import packprep
from packprep.planner.sample_count.schedulers import SCHEDULERS

# An example that matches is checked, but not run.
NOT_RUN = {
    r"://": "it names another machine",
    r"^pip |-m zipfile": "it installs",
    r"^scripts/": "CI runs it, and it makes an environment",
    r"^(python )?benchmarks/": "a benchmark takes minutes",
    r"^torchrun ": "other tests run it on two ranks",
    r"^python examples/toy_data.py$": "a fixture runs it once for all pages",
    r"dask_jobqueue": "it needs Slurm",
    r"(?m)^\+from packprep": "tests/trainers runs it, in that trainer's environment",
}
NOT_CODE = {"text", "csv", "json", "toml", "yaml"}
# What the prose quotes of other programs.
OTHERS_FLAGS = {
    "--sequence-packing-scheduler",
    "--calculate-per-token-loss",
    "--eod-mask-loss",
    "--train-iters",
}
OTHERS_KEYWORDS = {
    *("resume_from_checkpoint", "calculate_per_token_loss", "variable_seq_lengths"),
    *("eval_dataset", "batch_size", "num_workers", "data_files", "sort_keys", "sep"),
}

MODULES = packprep, packprep.runtime
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
FLAGS = {
    name: {flag for option in command.params for flag in option.opts if flag.startswith("--")}
    for name, command in main.commands.items()
}
EXTRAS = set(
    tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
)

every_page = pytest.mark.parametrize("name", PAGES)


def runs(example):
    excused = any(re.search(pattern, example.text) for pattern in NOT_RUN)
    return example.language not in NOT_CODE and not excused


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """No example reaches another machine, or leaves its scheduler to later tests."""

    def refuse(*arguments, **_):
        pytest.fail(f"an example uses the network: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    before = set(SCHEDULERS)
    yield
    for added in set(SCHEDULERS) - before:
        del SCHEDULERS[added]


@pytest.fixture(scope="module")
def toy_data(tmp_path_factory):
    """What the pages take for granted. A folder stands in for the README's name on the hub."""
    folder = tmp_path_factory.mktemp("toy")
    with contextlib.chdir(folder):
        runpy.run_path(str(ROOT / "examples/toy_data.py"), run_name="__main__")
        shutil.copytree("tiny", "HuggingFaceTB/SmolLM2-135M-Instruct")
        shapes = itertools.product([64, 256, 1024, 4096, 16384], [1, 2, 4, 8])
        times = [
            {"lengths": [n] * k, "seconds": 0.01 + k * (n + n * n / 9e3) / 1e5} for n, k in shapes
        ]
        write_jsonl("times.jsonl", times)
    return folder


def plan_for_one_process():
    """For a snippet that takes a `plan` for granted, or whose page made one for several ranks."""
    rng = random.Random(0)
    rows = [{"input_ids": rng.choices(range(3, 99), k=rng.randint(2, 40))} for _ in range(40)]
    write_jsonl("ids.jsonl", rows)
    packprep.make_plan("ids.jsonl", "plan", packprep.PlanConfig(seq_len=128), force=True)


def training_script():
    """The names that the snippets leave to the user."""
    plan_for_one_process()
    model = tiny()
    step = packprep.PackedReader("plan")[0]
    return {
        "packprep": packprep,
        "torch": torch,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.01),
        "per_token_log_probs": lambda model, batch: batch["tokens"].float(),
        "step": step,
        "batch": next(iter(step)),
        "data_iterator": (sample(number, 7, 8) for number in range(4)),
        "config": online_config("balanced"),
        "num_microbatches": 4,
        "pg_collection": None,
    }


def run_command(example, cli):
    program, *words = example.words
    assert program == "packprep", f"add it to NOT_RUN: {example.text}"
    if words[1:2] == ["plan"] and not Path("plan").exists():
        plan_for_one_process()
    if ">" in words:
        Path(words[-1]).write_text(cli(words[:-2]).stdout, encoding="utf-8")
        return
    output = cli(words).stdout
    assert example.output is None or shows(example.output, output), output


def made_up_seconds(model, lengths, vocabulary):
    """In place of real passes, which take a minute and depend on the machine's load."""
    return 1e-5 * (300 + sum(length * (1 + length / 900) for length in lengths))


def run_session(example, script):
    session = doctest.DocTestParser().get_doctest(example.text, script, "session", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False)
    assert result.attempted and not result.failed
    script.update(session.globs)


@pytest.mark.parametrize("name", [name for name in PAGES if any(map(runs, examples(PAGES[name])))])
def test_examples_run_in_their_order_and_print_what_is_shown(name, toy_data, cli, monkeypatch):
    shutil.copytree(toy_data, ".", dirs_exist_ok=True)
    monkeypatch.setattr("packprep.runtime.hf.timing._time_pack", made_up_seconds)
    script = {}
    for example in filter(runs, examples(PAGES[name])):
        print(example.text)
        if example.language == "sh":
            run_command(example, cli)
        elif example.language == "pycon":
            run_session(example, script)
        else:
            assert example.language == "python", "give the block a language that this test knows"
            if re.search(r"\bmodel[,(.)]", example.text) and "model =" not in example.text:
                script = training_script() | script
            exec(compile(example.text, name, "exec"), script)


@pytest.mark.parametrize("name", ["fine-tune", "megatron", "compare", "resume", "stages"])
def test_each_task_shows_real_output(name):
    compared = filter(runs, examples(PAGES[f"docs/{name}.md"]))
    assert any(re.search(r"\d", example.output or "") for example in compared)


def test_a_stale_output_is_noticed(cli):
    [fresh, stale] = examples(
        "```console\n$ packprep presets \\\n  chat-8k\n...\ndp = 8\n...\n"
        "$ packprep presets chat-8k\n...\ndp = 9\n...\n```"
    )
    run_command(fresh, cli)
    with pytest.raises(AssertionError, match="dp = 8"):
        run_command(stale, cli)
    with pytest.raises(AssertionError):
        run_session(Example("pycon", ">>> 1 + 1\n3\n"), {})


def flags_in(folder):
    """The scripts of one folder share their parsers."""
    return flags("".join(path.read_text() for path in folder.iterdir() if path.is_file()))


def check_command(words):
    if words[0] == "torchrun" and "packprep" in words:
        words = words[words.index("packprep") :]
    if words[0] == "packprep":
        arguments = words[2 : words.index(">") if ">" in words else None]
        main.commands[words[1]].make_context(words[1], arguments)
    for at, word in enumerate(words):
        if word.startswith(("scripts/", "benchmarks/", "examples/")):
            assert (ROOT / word).is_file()
            assert flags(" ".join(words[at:])) <= flags_in((ROOT / word).parent)


def exported_by(module):
    """An adapter whose trainer is not installed cannot be imported."""
    if module in ("packprep", "packprep.runtime"):
        return set(sys.modules[module].__all__)
    source = (ROOT / module.replace(".", "/")).with_suffix(".py").read_text()
    return set(ast.literal_eval(re.search(r"(?m)^__all__ = (.*)", source)[1]))


def check_python(text):
    """Its packprep names exist, and take the arguments that it passes."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("packprep"):
            assert {alias.name for alias in node.names} <= exported_by(node.module)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).startswith("packprep."):
            keywords = {keyword.arg: None for keyword in node.keywords}
            inspect.signature(pkgutil.resolve_name(ast.unparse(node.func))).bind(
                *node.args, **keywords
            )


def keywords_of(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


KEYWORDS = keywords_of(
    *(value for name, value in PUBLIC.items() if not name.endswith("Error")),
    packprep.ParallelGroups.from_mesh,
    packprep.Batch.as_hf,
    packprep.runtime.with_plan(Trainer).__init__,
)


def keywords_in(text):
    return set(re.findall(r"(?<![\w-])([a-z_]+)=(?!=)", text))


def check_diff(text):
    added = "\n".join(line[1:] for line in text.splitlines() if line.startswith("+"))
    check_python("\n".join(re.findall(r"^from .*", added, re.MULTILINE)))
    assert keywords_in(added) <= KEYWORDS
    assert set(re.findall(r"ParallelGroups\.(\w+)", added)) <= set(dir(packprep.ParallelGroups))


def check(example):
    if example.language == "sh":
        check_command(example.words)
    elif example.language == "python":
        check_python(example.text)
    elif example.language == "diff":
        check_diff(example.text)


@every_page
def test_examples_that_cannot_run_here_are_well_formed(name):
    for example in itertools.filterfalse(runs, examples(PAGES[name])):
        print(example.text)
        check(example)
    assert not re.findall(r"\n\n {4}(?:\$ )?(?:packprep|pip|python) .*", prose(PAGES[name])), (
        "fence these commands, so that they are tested"
    )


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "packprep plan s3://bucket/corpus -o plan --sequence-length 8"),
        ("sh", "packprep check s3://bucket/plan"),
        ("sh", "python benchmarks/gone.py"),
        ("sh", "torchrun examples/train.py PLAN MODEL --strategy ddp"),
        ("python", "packprep.make_plan('a', 'b', config, pool=pool)"),
        ("python", "packprep.plan('a')"),
        ("python", "from packprep.runtime import wrap"),
        ("diff", "+    iteration=iteration,"),
    ],
)
def test_a_stale_example_is_noticed(language, text):
    with pytest.raises((AssertionError, AttributeError, KeyError, TypeError, click.UsageError)):
        check(Example(language, text))


def test_every_excuse_is_needed():
    texts = [example.text for page in PAGES.values() for example in examples(page)]
    assert [old for old in NOT_RUN if not any(re.search(old, text) for text in texts)] == []


def members(kind):
    """With the attributes that its methods set."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    assigned = re.findall(r"self\.(\w+)", inspect.getsource(kind))
    return {*dir(kind), *assigned, *(field.name for field in fields)}


@every_page
def test_quoted_names_exist(name):
    spans = quoted(PAGES[name])
    text = "\n".join(spans)
    others = OTHERS_FLAGS | (
        flags_in(ROOT / "benchmarks") if "benchmarks/" in PAGES[name] else set()
    )
    assert flags(text) - others - {"--help", "--version"} <= set().union(*FLAGS.values())
    for span in spans:
        words = span.split()
        if words[0] == "packprep" and words[1:]:
            assert words[1].startswith("-") or flags(span) <= FLAGS[words[1]] | {"--help"}, span
        elif words[0] in FLAGS:
            assert flags(span) <= FLAGS[words[0]], span
    for dotted in re.findall(r"(?<![\w/-])packprep(?:\.\w+)+", text):
        pkgutil.resolve_name(dotted)
    for word, kind in ("batch", "Batch"), ("step", "Step"), ("reader", "PackedReader"):
        used = set(re.findall(rf"(?<![\w/]){word}\.(?!py\b)(\w+)", text))
        assert used <= members(PUBLIC[kind])
    calls = "\n".join(span for span in spans if "--" not in span and ":" not in span)
    assert keywords_in(calls) - OTHERS_KEYWORDS <= KEYWORDS
    for path in re.findall(r"(?<![\w/])(?:benchmarks|examples|packprep|scripts|tests)/\S*", text):
        assert any(ROOT.glob(path)), path
    for extras in re.findall(r'"\.\[(.*?)\]"', PAGES[name]):
        assert set(extras.split(",")) <= EXTRAS


@every_page
def test_links_lead_somewhere(name):
    for link in links(PAGES[name]):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = (ROOT / name).parent / path if path else ROOT / name
            assert target.exists(), link
            assert not anchor or anchor in anchors(target.read_text(encoding="utf-8")), link


def test_the_pages_that_the_code_names_exist():
    folders = "benchmarks", "cli", "examples", "packprep", "scripts", "tests"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    files += ROOT.glob("notebooks/*.ipynb")
    code = "".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"(?<![\w/])docs/[\w-]+\.(?:md|svg)", code))
    assert named
    assert [path for path in named if not (ROOT / path).is_file()] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(links(PAGES["README.md"])) == {"README.md"}


def test_the_manual_stays_short():
    assert sum(len(page.split()) for page in PAGES.values()) < 19_500


def test_the_site_builds_strictly_and_lists_every_flag_and_architecture():
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(Path("site").resolve())))
    page = Path("site/flags/index.html").read_text(encoding="utf-8")
    sections = dict(re.findall(r'<h2 id="(\w+)">(.*?)</pre>', page, re.DOTALL))
    for command, its_flags in FLAGS.items():
        assert its_flags <= flags(sections[command])
    assert "qwen3_moe" in Path("site/cost-model/index.html").read_text(encoding="utf-8")


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", "".join(PAGES.values())))
    assert {*PUBLIC, *keywords_of(packprep.PackedReader), *EXTRAS} <= words


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]*(?:\.pyi?)?)`", PAGES["docs/architecture.md"])
    assert len(named) > 20
    folders = ROOT, ROOT / "packprep", ROOT / "packprep/runtime"
    assert [path for path in named if not any((top / path).exists() for top in folders)] == []
