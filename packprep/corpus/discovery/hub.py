"""Datasets on the Hugging Face Hub. `datasets` keeps each as Arrow files, which are then read."""

import logging
import os
import re
from pathlib import Path

from packprep.corpus.formats.registry import format_by_name
from packprep.errors import CorpusError
from packprep.storage.hub_names import REVISION

PREFIX = "hf:"

_FORM = "hf:org/name[:config][@split][#revision]"
_NAME = re.compile(
    rf"(\w[\w.-]*/\w[\w.-]*)(?::([^@:/#]+))?(?:@(\w[\w.]*))?(?:#({REVISION}))?", re.ASCII
)
_TIMEOUT = 5  # seconds to learn whether a name is a dataset or a mistyped path
_log = logging.getLogger("packprep")


def hub_files(given: str) -> list[Path] | None:
    """The files of a dataset that is named in `_FORM`, or None if this is more likely a path."""
    is_marked = given.startswith(PREFIX) and "://" not in given
    match = _NAME.fullmatch(given.removeprefix(PREFIX))
    if not match:
        if is_marked:
            raise CorpusError(f"{given}: not a dataset's name. Write {_FORM}.")
        return None
    name, config, split, revision = match.groups()
    if not is_marked and (os.path.lexists(name.split("/")[0]) or format_by_name(Path(name))):
        return None
    try:
        if not is_marked:
            _check_exists(name)
        import datasets

        _log.info(f"Loading {name} from the Hugging Face Hub or its cache")
        splits = datasets.load_dataset(name, config, revision=revision, keep_in_memory=False)
    except Exception as error:  # of `datasets`, the hub's client, or whichever HTTP library it uses
        neither = "" if is_marked else "no such file or folder, and "
        cause = str(error).strip().partition("\n\n")[0] or type(error).__name__
        raise CorpusError(
            f"{given}: {neither}no dataset of this name could be loaded from the Hugging Face Hub "
            f"({cause}). Check the {'name' if is_marked else 'path or name'}; a gated dataset "
            "needs `hf auth login`."
        ) from None
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise CorpusError(
            f"{given}: it has no split {split!r}. Add one of {', '.join(f'@{n}' for n in splits)}. "
            "A revision comes after a #."
        )
    return [Path(file["filename"]) for file in splits[split].cache_files]


def _check_exists(name: str) -> None:
    """One short request, where `datasets` would try again and again."""
    from huggingface_hub import HfApi, constants

    if not constants.HF_HUB_OFFLINE:
        HfApi().dataset_info(name, timeout=_TIMEOUT)
