"""The keys of a store's entries, which outlast an upgrade.

An entry is named by a hash of its recipe: all that decides its content. Index-only plans point at
entries by name, so a scan keeps an old entry's name where it gives the same content, and keeps an
old entry that only an upgrade has outdated.
"""

import json
import uuid
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from packprep.corpus.changes import entry_damaged
from packprep.corpus.reading import Reading
from packprep.corpus.token_store.manifest import notes_name
from packprep.settings.scan_config import ScanConfig, split_later, without_unset
from packprep.storage.durable import read_record, write_record

# The rules by which a row becomes tokens and targets, each named by its first release. Add one when
# some file that was accepted gives other tokens or targets, or is now refused. Never remove one.
RULES = "0.2.0", "0.3.0"


class Recipe(NamedTuple):
    key: str
    earlier_keys: list[str]  # of the same file and settings, under the rules of earlier releases


class _Notes(msgspec.Struct):
    entry: str
    reading: dict[str, object]


def recipe_of(
    content: str | None, format: str, settings: ScanConfig, encoder: str | None
) -> Recipe:
    """`content` is a hash of the file, and `encoder` one of the tokenizer, whatever its name."""
    fields = without_unset(settings.scan_settings()) | {
        "tokenizer": encoder,
        "chat_template": None,
        "on_error": "stop",  # it changes nothing in a file without bad rows
        "ignore_keys": sorted(settings.ignored),
    }
    content = content or uuid.uuid4().hex  # a dataset in memory is always new
    keys = []
    for rules in RULES:
        known = split_later(fields)["settings"] if rules == RULES[0] else fields
        recipe = json.dumps([content, format, known, rules])
        keys.append(xxhash.xxh3_128_hexdigest(recipe.encode()))
    return Recipe(keys[-1], keys[:-1])


def write_notes(folder: Path, key: str, entry: str, reading: Reading, sync: bool = True) -> None:
    """Record which entry the recipe of this key gives, and how the file was read."""
    write_record(folder / notes_name(key), {"entry": entry, "reading": reading.to_json()}, sync)


def read_notes(folder: Path, key: str) -> tuple[Path, Reading]:
    path = folder / notes_name(key)
    try:
        notes = msgspec.convert(read_record(path), _Notes)
        return folder / notes.entry, Reading.from_json(notes.reading)
    except msgspec.ValidationError:
        raise entry_damaged(path) from None
