"""Settings as TOML: the file that `--config` reads, and the text that a plan prints."""

import json
import os
import re
import tomllib
from dataclasses import fields
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from packprep.costs.model_cost import ModelCost
from packprep.errors import ConfigError
from packprep.settings.config import PlanConfig
from packprep.settings.counts import parse_count, thousands_ambiguity
from packprep.settings.flags import REPEATED
from packprep.settings.given_costs import COSTS, own_costs
from packprep.wording import suggestion

PER_RANK = "max_seqlen_per_dp_cp_rank"
MAX_BYTES = 2**20

_TYPES: dict[str, Any] = {field.name: field.type for field in fields(PlanConfig)} | {PER_RANK: int}
_COUNTS = "total_tokens", "total_steps"
_PATHS = "model", "tokenizer", "chat_template", "after"
_NOT_SETTINGS = "corpus", "output", "workers", "cluster", "force", "gpus", "preset", "config"
_WANTED: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text in quotes",
    tuple[float, ...]: "a list, each a number",
    tuple[str, ...]: "a list, each text in quotes",
}
# tomllib's time and memory grow with the square of a dotted key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


def read_settings(path: str) -> dict[str, Any]:
    """A file's settings, by field name. A relative path in it is first sought beside it."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            settings = parse_settings(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Give --config a TOML file.") from None
    for name in _PATHS:
        value = settings.get(name)
        if value and isinstance(value, str):
            beside = os.path.join(os.path.dirname(os.path.expanduser(path)), value)
            if os.path.exists(beside):
                settings[name] = beside
    return settings


def parse_settings(data: bytes, place: str) -> dict[str, Any]:
    """Checks names and types, and reports every fault at once. `PlanConfig` checks the rest."""
    settings = {}
    problems = []
    for key, value in _load(data, place).items():
        try:
            name = setting_name(key, is_table=isinstance(value, dict))
            if name in settings:
                raise ConfigError(f"{name} is set twice, in two spellings. Keep one.")
            settings[name] = _checked(name, value)
        except ConfigError as error:
            problems.append(f"{place}: {error}")
    if problems:
        raise ConfigError("\n".join(problems[:20]))
    return settings


def setting_name(key: str, is_table: bool = False) -> str:
    """The field that a key names, spelled as that field or as its flag."""
    name = key.removeprefix("--").replace("-", "_")
    name = f"{name}s" if f"{name}s" in REPEATED else name
    if name in _NOT_SETTINGS:
        raise ConfigError(f"{name} is not a setting of the plan. Give it on the command line.")
    if name not in _TYPES:
        remedy = suggestion(name, () if is_table else _TYPES) or (
            " The settings are the flags of packprep plan, under no [heading]."
        )
        raise ConfigError(f"there is no setting {key!r:.60}.{remedy}")
    return name


def _load(data: bytes, place: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{place}: a settings file has at most 1 MiB. Check the path.")
    try:
        text = data.decode(json.detect_encoding(data))
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise ConfigError(f"{place}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{place}: nested too deeply for a settings file.") from None
    except ValueError as error:
        raise ConfigError(
            f"{place}: not valid TOML: {error!s:.200}. Write one setting a line, such as "
            'seq_len = 8192 or overlong = "split".'
        ) from None


def _checked(name: str, value: Any) -> Any:
    if not _is_small(value):
        raise ConfigError(f"{name} has a number or a nesting far beyond its range. Correct it.")
    if name == "model" and isinstance(value, dict):
        from packprep.costs.model.cost_file import parse_cost_file

        return parse_cost_file(value, name)
    if name in _COUNTS and isinstance(value, str):
        ambiguity = thousands_ambiguity(value)
        if ambiguity:
            raise ConfigError(f"{name}: {ambiguity}")
        value = parse_count(value) or value
    kind = _TYPES[name]
    kind = get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind
    if get_origin(kind) is tuple:
        value = tuple(value) if isinstance(value, list) else (value,)
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        wanted = _WANTED.get(kind) or " or ".join(map(_value, get_args(kind)))
        raise ConfigError(f"{name} must be {wanted}, not {value!r:.60}.") from None
    return value


def _is_small(value: Any, depth: int = 4) -> bool:
    """Python can neither print a huge integer nor make a float of it."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_small(item, depth - 1) for item in items)
    return not isinstance(value, int) or abs(value) < 2**80


def to_toml(config: PlanConfig) -> str:
    """The settings that are not defaults. `--config` makes an equal config of them."""
    settings = {field.name: getattr(config, field.name) for field in fields(config)}
    costs = own_costs(config)
    lines = [
        f"{name} = {_value(value)}\n"
        for name, value in settings.items()
        if (name in costs if name in COSTS else value != getattr(PlanConfig, name, None))
    ]
    return "".join(lines)


def _value(value: Any) -> str:
    if isinstance(value, ModelCost):
        return _value({key: cost for key, cost in value.to_json().items() if cost is not None})
    if isinstance(value, dict):
        pairs = (
            f"{key} = {_value(item)}" for key, item in value.items() if key != "windows" or item
        )
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value)) + '"'
    return str(value).lower()


def _escaped(character: str) -> str:
    if character in '"\\\n\t':
        return json.dumps(character)[1:-1]
    return character if character.isprintable() else f"\\U{ord(character):08X}"
