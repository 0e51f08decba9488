"""Names on the Hugging Face hub, which may be pinned to a commit, a tag or a branch."""

import os
import re
from typing import Any

REVISION = r"\w[\w./-]*"

# Only a dataset's name uses @ for something else, its split.
_PINNED = re.compile(rf"((?:\w[\w.-]*/)?\w[\w.-]*)[#@]({REVISION})", re.ASCII)


def split_revision(name: str) -> tuple[str, dict[str, Any]]:
    """`org/name#v1` gives `org/name`, and `revision="v1"` for the hub. A local path wins."""
    match = _PINNED.fullmatch(name)
    if not match or os.path.lexists(name):
        return name, {}
    return match[1], {"revision": match[2]}
