"""Take a row's images out, in any of the usual layouts, and leave `<image>` in their places."""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

from packprep.corpus.keys import IMAGE_KEYS, key_of
from packprep.corpus.reading import Reading
from packprep.corpus.text.cells import BadRow, is_absent, parsed, quoted
from packprep.corpus.text.messages import IMAGE, listed_messages
from packprep.corpus.text.rows import CHATS, Rules

MAX_IMAGES = 4096  # in a row

Source = str | bytes  # a path or a data URL, or the bytes of an image's file

_PART_TYPES = "image", "image_url", "input_image"
_IN_A_PART = "image", "image_url", "url", "path", "bytes", "base64"
_CONTENTS = "content", "value"
_MAY_HAVE_TURNS = (*CHATS, "prompt", "completion", "response", "chosen", "rejected")
_LISTED = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']""", re.IGNORECASE)
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def take_images(
    given: dict[str, Any], rules: Rules, reading: Reading
) -> tuple[dict[str, Any], list[Source]]:
    row = {}
    listed: list[list[Source]] = []
    for name, value in given.items():
        if key_of(name) not in IMAGE_KEYS or key_of(name) in rules.ignored:
            row[name] = value
        elif not is_absent(value):
            listed.append(_sources(value, repr(name)))
            reading.used.add(name)
    listed = [sources for sources in listed if sources]
    if any(sources != listed[0] for sources in listed):
        raise BadRow("it has several columns of images, which differ. Keep one.")
    parts = _Parts()
    keys = dict.fromkeys((*_MAY_HAVE_TURNS, key_of(rules.column or "")))
    for name in (name for key in keys for name in row if key_of(name) == key):
        if _holds_turns(row[name], name) and key_of(name) not in rules.ignored:
            row[name] = list(map(parts.marked, listed_messages(row[name], repr(name))))
    if listed and parts.sources and listed[0] != parts.sources:
        raise BadRow("it has images both in its messages and in a column. Keep one of the two.")
    sources = listed[0] if listed else parts.sources
    if len(sources) > MAX_IMAGES:
        raise BadRow(f"it has {len(sources):,} images, and the limit is {MAX_IMAGES:,}. Split it.")
    if sources and not parts.has_lists:
        _lead_with(row, len(sources))
    return row, parts.in_order(sources)


class _Parts:
    """The images among the parts of one row's messages."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.has_lists = False  # whether any content is a list of parts
        self._indices: list[Any] = []

    def marked(self, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        lists = [n for n in message if key_of(n) in _CONTENTS and isinstance(message[n], list)]
        self.has_lists |= bool(lists)
        return message | {name: list(map(self._as_text, message[name])) for name in lists}

    def in_order(self, sources: list[Source]) -> list[Source]:
        """A part may say which of the row's images it shows."""
        if all(index is None for index in self._indices):
            return sources
        if sorted(map(str, self._indices)) != sorted(map(str, range(len(sources)))):
            raise BadRow(
                f"its parts name the images {quoted(self._indices)}, and it has {len(sources):,}. "
                "Name each once, counting from 0."
            )
        return [sources[int(index)] for index in self._indices]

    def _as_text(self, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        fields = {key_of(name): value for name, value in part.items() if value is not None}
        has_image = not fields.keys().isdisjoint(("image", "image_url"))
        if str(fields.get("type", "image" if has_image else "")).lower() not in _PART_TYPES:
            return part
        if not is_absent(fields.get("text")):
            raise BadRow("a part has both an image and a text. Give each a part of its own.")
        for name in "min_pixels", "max_pixels", "resized_height", "resized_width":
            if name in fields:
                raise BadRow(f"an image has its own {name}. Remove it, and pass --max-pixels.")
        self._indices.append(fields.get("index"))
        if not fields.keys().isdisjoint(_IN_A_PART):
            self.sources.append(_source(fields, "a part"))
        return {"type": "text", "text": IMAGE}


def _holds_turns(value: Any, name: str) -> bool:
    if isinstance(value, str):
        return bool(_LISTED.match(value))
    return isinstance(value, list) or (isinstance(value, dict) and key_of(name) in CHATS)


def _lead_with(row: dict[str, Any], count: int) -> None:
    """As in TRL, `messages` or a `prompt` with no mark begin with their images."""
    if any(IMAGE in str(value) for value in row.values()):
        return
    for name in (name for name in row if key_of(name) in ("messages", "prompt")):
        for at, message in enumerate(row[name] if isinstance(row[name], list) else ()):
            is_user = isinstance(message, dict) and message.get("role") == "user"
            if is_user and isinstance(message.get("content"), str):
                row[name][at] = message | {"content": IMAGE * count + message["content"]}
                return


def _sources(value: Any, what: str) -> list[Source]:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parsed(value, what)
    return [_source(one, what) for one in (value if isinstance(value, list) else [value])]


def _source(value: Any, what: str) -> Source:
    """`datasets` keeps an image as its bytes, its path or both."""
    if isinstance(value, dict):
        names = [name for name in ("bytes", *_IN_A_PART) if not is_absent(value.get(name))]
        inner = value[names[0]] if names else None
        is_bare = names[:1] == ["base64"] and isinstance(inner, str) and inner[:5] != "data:"
        return _source(f"data:;base64,{inner}" if is_bare else inner, what)
    if not isinstance(value, str | bytes) or not value.strip():
        raise BadRow(f"{what} has {quoted(value)} for an image. Give a path, a data URL or bytes.")
    if isinstance(value, bytes):
        return value
    value = value.strip()
    if value[:7].lower() == "file://" and urlsplit(value).netloc in ("", "localhost"):
        return unquote(urlsplit(value).path)
    if _REMOTE.match(value):
        raise BadRow(
            f"the image {quoted(value)} is at a remote address, which packprep never fetches. "
            "Download it, and give its path."
        )
    return value
