"""Corpora of text and of chats, made from what is installed here."""

import json
import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def documents(megabytes: float, size: int) -> Iterator[str]:
    """This environment's Python files, cut to a size in characters. If too few, they repeat."""
    root = Path(sysconfig.get_path("purelib"))
    paths = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
    paths = sorted(path for path in paths if path.suffix == ".py")
    left = megabytes * 1e6
    while True:
        for path in paths:
            text = path.read_bytes().decode(errors="replace").replace("\0", "")
            for start in range(0, len(text), size):
                part = text[start : start + size]
                if part.isspace():  # it may have no token, and then packprep adds no EOS either
                    continue
                yield part
                left -= len(part)
                if left <= 0:
                    return


def chats(megabytes: float, size: int) -> Iterator[list[dict[str, str]]]:
    """Each has two questions and two answers."""
    for text in documents(megabytes, size):
        turn = len(text) // 4 + 1
        parts = [text[start : start + turn] for start in range(0, len(text), turn)]
        if len(parts) == 4 and all(part.strip() and "<|" not in part for part in parts):
            roles = ["user", "assistant"] * 2
            yield [{"role": role, "content": part} for role, part in zip(roles, parts, strict=True)]


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
