"""Before the first sample is read: find the corpus's files, and settle how to read them.

A token store among the sources stands for the files that were scanned into it. Its tokens are
fixed, so the settings must agree with those that made it.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Generic, TypeVar

from packprep.corpus.encoders import load_encoder
from packprep.corpus.inputs import Input, find_inputs
from packprep.corpus.reading import LeftOut
from packprep.corpus.text.tokenizer import absolute_if_local
from packprep.corpus.token_store.manifest import TokenStore, entry_of, read_store
from packprep.errors import ConfigError
from packprep.settings.flags import flag
from packprep.settings.scan_config import IMAGE_SETTINGS, TEXT_SETTINGS, ScanConfig, folded

Config = TypeVar("Config", bound=ScanConfig)
Stores = dict[str, TokenStore]  # by path

_NEED_TOKENIZER = *TEXT_SETTINGS, *IMAGE_SETTINGS
_log = logging.getLogger("packprep")


@dataclass(frozen=True)
class StoredInput:
    """A file whose samples are read from a token store."""

    name: str
    format: str
    source: int
    entry: Path
    notes: str | None  # the key of the notes on how it was read


@dataclass(frozen=True, kw_only=True)
class PreparedScan(Generic[Config]):
    inputs: list[Input | StoredInput]
    names: list[str]  # of the sources
    config: Config  # as given, with the settings that the stores share
    lengths: bool  # whether the files hold only lengths
    encoder: str | None  # its fingerprint, if there is text to encode
    vocabulary: str | None  # its hash
    tokenizer: str | None  # where to load it from
    left_out: list[LeftOut]  # now, or when a store was scanned


def prepare_scan(corpus: Any, config: Config, lengths: bool) -> PreparedScan[Config]:
    if config.processor:
        config = replace(config, tokenizer=config.processor)
    if config.image_root and not os.path.isdir(os.path.expanduser(config.image_root)):
        raise ConfigError(f"{config.image_root}: no such folder. Correct --image-root.")
    inputs, names, left_out = find_inputs(corpus, config, lengths)
    stores = _open_stores(inputs)
    only_stores = all(given.format == "store" for given in inputs)
    settings = portable(config)
    vocabularies = {path: store.vocabulary for path, store in stores.items()}
    tokenizers = [settings.tokenizer, *(store.settings.tokenizer for store in stores.values())]
    fingerprint = None
    if settings.tokenizer:
        encoder = load_encoder(settings)
        vocabularies[f"--tokenizer {config.tokenizer}"] = encoder.vocabulary
        if only_stores:
            _require_encoder(stores, settings, encoder.fingerprint)
        else:
            fingerprint = encoder.fingerprint
    if stores:
        config = replace(config, **_shared_settings(stores, settings, only_stores))
    return PreparedScan(
        inputs=list(_with_stored_files(inputs, stores)),
        names=names,
        config=config,
        lengths=lengths,
        encoder=fingerprint,
        vocabulary=_common_vocabulary(vocabularies),
        tokenizer=next(filter(None, tokenizers), None),
        left_out=left_out + [entry for store in stores.values() for entry in store.left_out],
    )


def portable(config: ScanConfig) -> ScanConfig:
    """The scan's settings alone, with paths that hold in any working folder."""
    fields = config.scan_settings()
    for name in "tokenizer", "chat_template", "processor", "image_root":
        fields[name] = fields[name] and absolute_if_local(fields[name])
    return ScanConfig(**fields)


def _open_stores(inputs: list[Input]) -> Stores:
    stores = {given.name: read_store(given.origin) for given in inputs if given.format == "store"}
    for path, store in stores.items():
        if not store.notes and store.settings.tokenizer:
            _log.warning(
                f"{path}: release 0.2 scanned this store, and passed over marks such as 'training' "
                "and columns such as 'context'. If its corpus has any, run its scan again."
            )
    return stores


def _with_stored_files(inputs: list[Input], stores: Stores) -> Iterator[Input | StoredInput]:
    for given in inputs:
        if given.format != "store":
            yield given
            continue
        store = stores[given.name]
        for file, notes in zip_longest(store.files, store.notes):
            entry = entry_of(given.origin.absolute(), file)
            yield StoredInput(file.path, file.format, given.source, entry, notes)


def _shared_settings(stores: Stores, given: ScanConfig, only_stores: bool) -> dict[str, Any]:
    """The settings that the stores share, and that were not given. A conflict is refused."""
    shared: dict[str, Any] = {}
    for name, value in given.scan_settings().items():
        stored_values = {getattr(store.settings, name) for store in stores.values()}
        if value != getattr(ScanConfig, name):
            for path, store in stores.items():
                if _conflicts(store, name, value, only_stores):
                    raise _not_scanned_with(path, flag(name))
        elif name == "keep_columns":
            shared[name] = _common_columns(stores, only_stores)
        elif only_stores and len(stored_values) == 1:
            shared[name] = stored_values.pop()
    if not shared.get("tokenizer", given.tokenizer):  # the stores name different ones
        shared = {name: shared[name] for name in shared if name not in _NEED_TOKENIZER}
    if given.targets != "all" and any(store.settings.targets == "all" for store in stores.values()):
        _log.info("A store that was scanned with --targets all keeps every token as a target.")
    return shared


def _conflicts(store: TokenStore, name: str, value: Any, only_stores: bool) -> bool:
    """Beside other files, a setting that only says how to read a file is meant for those."""
    stored = getattr(store.settings, name)
    if name == "keep_columns":
        return not set(value) <= set(stored)
    if name == "ignore_keys":
        return only_stores and not set(map(folded, value)) <= store.settings.ignored
    if name in ("tokenizer", "processor") or (name == "chat_template" and store.encoder):
        return False  # their content counts, and not their names
    return value != stored and (only_stores or name in ("append_eos", "bundle_by"))


def _require_encoder(stores: Stores, given: ScanConfig, fingerprint: str) -> None:
    """With no text left to read, a tokenizer or template that is given must be the stores'."""
    for path, store in stores.items():
        is_comparable = store.encoder and (given.chat_template or not store.settings.chat_template)
        if is_comparable and store.encoder != fingerprint:
            flags = "--tokenizer and --chat-template" if given.chat_template else "--tokenizer"
            raise _not_scanned_with(path, flags)


def _not_scanned_with(path: str, flags: str) -> ConfigError:
    return ConfigError(
        f"{path}: the store was not scanned with this {flags}, and a plan cannot change its "
        f"tokens. Leave {flags} out, or scan again."
    )


def _common_columns(stores: Stores, only_stores: bool) -> tuple[str, ...]:
    kept = {path: store.settings.keep_columns for path, store in stores.items()}
    first = next(iter(kept.values())) if only_stores else ()
    common = tuple(name for name in first if all(name in names for names in kept.values()))
    for path, names in kept.items():
        for name in names:
            if name not in common:
                _log.warning(
                    f"{path}: its column {name!r} is left out of the plan. To keep it, give every "
                    "source that column, and pass --keep-column."
                )
    return common


def _common_vocabulary(vocabularies: dict[str, str | None]) -> str | None:
    """They come by the name of each store, and of the tokenizer that reads the other files."""
    known = {vocabulary: name for name, vocabulary in vocabularies.items() if vocabulary}
    if len(known) > 1:
        first, second, *_ = known.values()
        raise ConfigError(
            f"{first} and {second} have different tokenizers, so the same id would mean different "
            "tokens. Scan every source with one --tokenizer."
        )
    return next(iter(known), None)
