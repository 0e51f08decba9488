"""The settings that decide which tokens and targets a corpus has."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, get_args

from packprep.errors import ConfigError
from packprep.settings.flags import flag

Targets = Literal["assistant", "all"]
OnError = Literal["stop", "skip"]
Quoting = Literal["auto", "csv", "none"]
Turns = Literal["each", "last", "all"]
IdType = Literal["uint16", "uint32"]

INT32_MAX = 2**31 - 1
TEXT_SETTINGS = "chat_template", "trust_remote_code", "reference_tokenizer", "targets", "turns"
IMAGE_SETTINGS = "processor", "image_root", "min_pixels", "max_pixels"
# Files name these only where they are set, so that a corpus without them keeps its keys and ids.
RARE_SETTINGS = (
    *("turns", "bundle_by", "share_prefixes", "reference_tokenizer", "eos_id", "id_type"),
    *(*IMAGE_SETTINGS, "max_images_per_pack", "encoder_scale"),
)
# Earlier releases refuse a file whose `settings` has these, so manifests hold them beside it.
LATER_SETTINGS = (
    *("ignore_keys", "quoting", "model_details", "output_share"),
    *("gpu", "sharding", "ep", "recompute", "lora_rank", "kernels", "attention"),
    *("after", "after_step", "holdout", "ramp_up", "loss_mean"),
    *RARE_SETTINGS,
)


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
    ignore_keys: tuple[str, ...] = ()
    quoting: Quoting = "auto"
    turns: Turns | None = None  # unset, it is "all" with a warning where that loses something
    bundle_by: str | None = None
    processor: str | None = None  # a hub name or a folder. It brings the tokenizer
    image_root: str | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    reference_tokenizer: bool = False  # whether to do without the fast engine
    eos_id: int | None = None  # where the samples of a flat array end
    id_type: IdType | None = None  # of a flat array that has no header

    def __post_init__(self) -> None:
        self._check_scan_values()
        conflicts = list(scan_conflicts(self))
        if conflicts:
            raise ConfigError("\n".join(conflicts))

    def scan_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(ScanConfig)}

    @property
    def ignored(self) -> frozenset[str]:
        """`ignore_keys`, in the form in which keys are compared."""
        return frozenset(map(folded, self.ignore_keys))

    def _check_scan_values(self) -> None:
        """Check each field, and store it as a plain value so that equal settings hash alike."""
        for name in "append_eos", "eos_id":
            if getattr(self, name) is not None:
                self._check_whole(name, 0, INT32_MAX)
        for name in "min_pixels", "max_pixels":
            if getattr(self, name) is not None:
                self._check_whole(name, 1, INT32_MAX)
        texts = {
            "processor": "a name or a folder",
            "image_root": "a folder",
            "column": "a column's name",
            "bundle_by": "a column's name",
            "tokenizer": "a name or a folder",
            "chat_template": "a file or a template",
        }
        for name, wanted in texts.items():
            value = getattr(self, name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif value is not None and not (isinstance(value, str) and value):
                raise invalid(name, wanted, value)
        self._check_names("keep_columns", "a column's name")
        self._check_names("ignore_keys", "a key's name")
        self._check_switch("trust_remote_code")
        self._check_switch("reference_tokenizer")
        self._check_choice("targets", Targets)
        self._check_choice("on_error", OnError)
        self._check_choice("quoting", Quoting)
        if self.turns is not None:
            self._check_choice("turns", Turns)
        if self.id_type is not None:
            self._check_choice("id_type", IdType)

    def _check_names(self, name: str, wanted: str) -> None:
        """One name may stand for a list of one."""
        given = getattr(self, name)
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        names = tuple(given) if is_list else (given,)
        if not all(isinstance(one, str) and one for one in names):
            raise invalid(name, wanted, given)
        object.__setattr__(self, name, tuple(dict.fromkeys(names)))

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


def folded(name: object) -> str:
    """A key or a column's name, without what people vary: letter case, and spaces around it."""
    return str(name).strip().lower()


def without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if name not in RARE_SETTINGS or not (value is None or value is False)
    }


def split_later(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The two keys under which a manifest holds these settings."""
    earlier = {name: value for name, value in settings.items() if name not in LATER_SETTINGS}
    return {
        "settings": earlier,
        "later_settings": {name: settings[name] for name in LATER_SETTINGS if name in settings},
    }


def join_later(manifest: dict[str, Any]) -> dict[str, Any]:
    return {**manifest["settings"], **manifest.get("later_settings", {})}


def is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def invalid(name: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"{flag(name)} must be {wanted}, not {value!r}.")


def _processor_conflicts(config: ScanConfig) -> Iterator[str]:
    if config.processor is None:
        for name in (name for name in IMAGE_SETTINGS if getattr(config, name)):
            yield f"{flag(name)} has no effect without --processor. Add that, or leave it out."
        return
    if config.tokenizer not in (None, config.processor):
        yield "--processor brings its own tokenizer. Leave --tokenizer out."
    if config.bundle_by or config.turns == "each":
        yield "--bundle-by and --turns each make bundles, which cannot go with --processor."
    if config.max_pixels and (config.min_pixels or 0) > config.max_pixels:
        yield "--min-pixels is above --max-pixels. Correct one of them."


def scan_conflicts(config: ScanConfig) -> Iterator[str]:
    has_text = bool(config.tokenizer or config.processor)
    for name in TEXT_SETTINGS:
        if not has_text and getattr(config, name) != getattr(type(config), name):
            yield f"{flag(name)} has no effect without --tokenizer. Add that, or leave it out."
    yield from _processor_conflicts(config)
    if config.id_type and config.eos_id is None:
        yield "--id-type has no effect without --eos-id. Add that, or leave it out."
    if has_text and config.keep_columns:
        yield (
            "--keep-column needs one value per token, so it cannot go with --tokenizer. "
            "Tokenize the corpus yourself, or leave it out."
        )
    if config.turns in ("each", "last") and config.targets == "all":
        yield f"--turns {config.turns} trains one answer at a time. Leave --targets all out."
    for column in (config.column, config.bundle_by, *config.keep_columns):
        if column and folded(column) in config.ignored:
            yield f"--ignore-key names {column!r}, which another flag asks for. Leave one out."
