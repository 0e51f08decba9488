"""Token stores as inputs: the files that they stand for, and the settings that made them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packprep.conflicts import flag
from packprep.corpus.inputs import Input
from packprep.errors import ConfigError
from packprep.scan_config import ScanConfig
from packprep.store.token_store import StoredFile, TokenStore, entry_of, read_store

Settings = TypeVar("Settings", bound=ScanConfig)

_NEED_TOKENIZER = "chat_template", "trust_remote_code", "targets"


@dataclass(frozen=True)
class StoredInput:
    """A file whose samples are read from a store."""

    file: StoredFile
    entry: Path
    group: int


def open_stores(inputs: list[Input]) -> dict[str, TokenStore]:
    return {given.name: read_store(given.origin) for given in inputs if given.format == "store"}


def expanded(inputs: list[Input], stores: dict[str, TokenStore]) -> Iterator[Input | StoredInput]:
    for given in inputs:
        if given.format != "store":
            yield given
            continue
        for file in stores[given.name].files:
            yield StoredInput(file, entry_of(given.origin.absolute(), file), given.group)


def with_settings_of(
    stores: dict[str, TokenStore], config: Settings, given: ScanConfig, alone: bool
) -> Settings:
    """Refuse settings that the stores were not scanned with, and take on those that they share.

    `given` is `config` with absolute paths. Unless the stores are `alone`, settings that only say
    how to read a file are for the other files.
    """
    shared = {}
    for name, value in given.scan_settings().items():
        theirs = {path: getattr(store.settings, name) for path, store in stores.items()}
        if value == getattr(ScanConfig, name):
            if alone and len(set(theirs.values())) == 1:
                shared[name] = next(iter(theirs.values()))
            continue
        for path, stored in theirs.items():
            if name == "keep_columns":
                differs = not set(value) <= set(stored)
            else:
                differs = value != stored and (
                    name == "append_eos" or (alone and name != "tokenizer")
                )
            if differs:
                raise ConfigError(
                    f"{path}: the store was not scanned with this {flag(name)}, and a plan cannot "
                    f"change its tokens. Leave {flag(name)} out, or scan again with it."
                )
    if not shared.get("tokenizer", config.tokenizer):  # the stores name theirs differently
        shared = {name: shared[name] for name in shared if name not in _NEED_TOKENIZER}
    return replace(config, **shared) if shared else config


def common_vocabulary(vocabularies: dict[str, str | None]) -> str | None:
    """By the name of each store, and of the tokenizer that reads the other files."""
    known = {vocabulary: name for name, vocabulary in vocabularies.items() if vocabulary}
    if len(known) > 1:
        first, second, *_ = known.values()
        raise ConfigError(
            f"{first} and {second} have different tokenizers, so the same id would mean different "
            "tokens. Scan every source with one --tokenizer."
        )
    return next(iter(known), None)
