"""Some formats keep one run of samples in several files, of which one stands for all."""

from collections.abc import Iterator
from pathlib import Path

from packprep.corpus.formats import datatrove
from packprep.corpus.formats.flat import NEEDS_EOS
from packprep.corpus.formats.registry import parts_of
from packprep.errors import CorpusError
from packprep.storage.tree import Tree


def join_companions(
    files: list[tuple[Path, int]], tree: Tree, reads_flat: bool
) -> Iterator[tuple[Path, int]]:
    """A `.idx` stands for its `.bin`, and a `.ds` for its index, whichever of them were found."""
    named = {file for file, _ in files}
    for file, source in files:
        head, form = _head_of(file)
        if form is None or (reads_flat and file.suffix == ".bin" and not tree.is_file(head)):
            yield file, source
            continue
        for part in parts_of(head, form):
            if not tree.is_file(part):
                hint = f" {NEEDS_EOS}" if part.suffix == ".idx" else ""
                raise CorpusError(
                    f"{part}: no such file, and {file.name} needs it. Restore it.{hint}"
                )
        if file == head or head not in named:
            yield head, source
        if form == "datatrove":  # its other companions must not add it again
            named.add(head)


def _head_of(file: Path) -> tuple[Path, str | None]:
    if file.suffix in (".bin", ".idx"):
        return file.with_suffix(".idx"), "megatron"
    head = datatrove.tokens_beside(file) or file
    return head, "datatrove" if head.suffix.lower() == ".ds" else None
