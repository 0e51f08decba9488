"""The settings that decide which tokens and targets a corpus has."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, get_args

from packprep.conflicts import flag, scan_conflicts
from packprep.errors import ConfigError

Targets = Literal["assistant", "all"]
OnError = Literal["stop", "skip"]

INT32_MAX = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class ScanConfig:
    """The flags of `packprep scan`, as fields. `PlanConfig` has them too."""

    column: str | None = None
    append_eos: int | None = None
    keep_columns: tuple[str, ...] = ()
    tokenizer: str | None = None  # a hub name or a folder
    chat_template: str | None = None  # a Jinja file, or its text
    trust_remote_code: bool = False
    targets: Targets = "assistant"
    on_error: OnError = "stop"

    def __post_init__(self) -> None:
        self._check_scan_values()
        if conflicts := list(scan_conflicts(self)):
            raise ConfigError("\n".join(conflicts))

    def scan_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(ScanConfig)}

    def _check_scan_values(self) -> None:
        """Check each field, and store it as a plain value so that equal settings hash alike."""
        if self.append_eos is not None:
            self._check_whole("append_eos", 0, INT32_MAX)
        texts = {"column": "a column's name", "tokenizer": "a name or a folder"}
        for name, wanted in (texts | {"chat_template": "a file or a template"}).items():
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif value is not None and not (isinstance(value, str) and value):
                raise invalid(name, wanted, value)
        kept: Any = self.keep_columns
        kept = tuple(kept) if isinstance(kept, Iterable) and not isinstance(kept, str) else (kept,)
        if not all(isinstance(name, str) and name for name in kept):
            raise invalid("keep_columns", "a column's name", self.keep_columns)
        object.__setattr__(self, "keep_columns", tuple(dict.fromkeys(kept)))
        self._check_switch("trust_remote_code")
        self._check_choice("targets", Targets)
        self._check_choice("on_error", OnError)

    def _check_whole(self, name: str, least: int, most: int) -> None:
        value = getattr(self, name)
        if not is_number(value, Integral) or not least <= value <= most:
            raise invalid(name, f"a whole number from {least} to {most:,}", value)
        object.__setattr__(self, name, int(value))

    def _check_switch(self, name: str) -> None:
        if not isinstance(getattr(self, name), bool):
            raise invalid(name, "True or False", getattr(self, name))

    def _check_choice(self, name: str, kind: Any) -> None:
        *others, last = choices = get_args(kind)
        if getattr(self, name) not in choices:
            raise invalid(name, f"{', '.join(others)} or {last}", getattr(self, name))


def is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def invalid(name: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{flag(name)} must be {wanted}, not {value!r}.")
