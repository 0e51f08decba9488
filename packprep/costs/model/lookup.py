"""Find the JSON file that `--model` names, on disk or on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from packprep.errors import ConfigError
from packprep.storage.hub_names import split_revision
from packprep.storage.json_object import parse_object

CONFIG = "config.json"
MAX_BYTES = 2**24  # a larger file holds weights or a vocabulary

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REMEDY = "Give --model a config.json, its folder, its hub name or a file from calibrate -o."


def load(source: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """The place to name in errors, and the file's fields. A local path wins over a hub name."""
    name = os.fsdecode(source)
    if not name.strip():
        raise ConfigError(f"--model is empty. {_REMEDY}")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        name = os.path.join(name, CONFIG)
        path = os.path.join(path, CONFIG)
    elif is_on_hub(source):
        path = _download(name)
    return name, _read(Path(path), name)


def is_on_hub(source: object) -> bool:
    """Whether this is no local path, and has the form of a name on the hub."""
    if not isinstance(source, str) or os.path.lexists(os.path.expanduser(source)):
        return False
    name, _ = split_revision(source)
    return bool(_HUB_NAME.fullmatch(name)) and not source.lower().endswith(".json")


def home_of(source: object) -> str | None:
    """The hub name or the folder of a whole model. A lone file has none."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = os.path.abspath(os.path.expanduser(os.fsdecode(source)))
    if os.path.isdir(path):
        return path
    return str(source) if is_on_hub(source) else None


def _download(name: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    repository, pin = split_revision(name)
    try:
        return hf_hub_download(repository, CONFIG, **pin)
    except errors.GatedRepoError:
        raise ConfigError(
            f"{name}: this model is gated on the Hugging Face hub. Accept its terms there and set "
            f"HF_TOKEN, or give --model a local copy of its {CONFIG}."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "the Hugging Face hub has no such model (a private one needs HF_TOKEN)"
    except errors.RevisionNotFoundError:
        problem = "the model on the Hugging Face hub has no such revision"
    except errors.LocalEntryNotFoundError:
        problem = "the Hugging Face hub is out of reach or refuses it, with no copy in its cache"
    except errors.EntryNotFoundError:
        problem = f"the model of that name on the Hugging Face hub has no {CONFIG}"
    except Exception as error:  # the hub's HTTP library, and so its errors, differ by release
        problem = f"asking the Hugging Face hub failed ({type(error).__name__})"
    raise ConfigError(
        f"{name}: no such file or folder, and {problem}. Check the name, or give --model the "
        f"path of a {CONFIG}."
    )


def _read(path: Path, name: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"{name}: no such file or folder. {_REMEDY}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name}: it cannot be read ({error}). {_REMEDY}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name}: far too large for a {CONFIG}. {_REMEDY}")
    return parse_object(data, name, _REMEDY, ConfigError)
