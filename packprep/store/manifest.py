"""`manifest.json`: what a plan is, and which shards belong to it."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from packprep.config import PlanConfig
from packprep.errors import PlanError
from packprep.wording import counted

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
PACKS = "packs"
STORE = "token-store.json"
SKIPPED = "skipped.jsonl"
SHARD_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+\.arrow")


@dataclass(frozen=True, kw_only=True)
class Source:
    """One file of the corpus."""

    path: str
    format: str
    samples: int
    tokens: int
    fingerprint: str  # of its tokens and targets, whatever the format
    probe: str | None = None  # of its bytes, in an index-only plan
    stored: str | None = None  # its tokens in a token store, if they were read from one


@dataclass(frozen=True, kw_only=True)
class Group:
    """The files of one of the corpus's paths: a source of a blend, as users say."""

    name: str
    samples: int
    tokens: int
    planned_samples: int  # each repeat counts
    planned_tokens: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    name: str
    first_step: int
    steps: int
    packs: int
    size: int
    index_checksum: str
    checksum: str | None = None  # of the whole file; version 1 has none


@dataclass(frozen=True, kw_only=True)
class Counts:
    """What the plan holds over all epochs, and what became of the corpus in each."""

    samples: int
    tokens: int
    loss_tokens: int
    pieces: int
    packs: int
    filler_packs: int
    steps: int
    samples_read: int
    tokens_read: int
    padding_stripped: int
    eos_appended: int
    empty_samples: int
    samples_without_targets: int
    dropped_samples: int
    truncated_samples: int
    split_samples: int
    lost_tokens: int
    lost_targets: int
    skipped_rows: int = 0

    def changes(self) -> list[str]:
        """A sentence for each way in which the plan differs from the corpus, or may surprise."""
        tokens, targets = counted(self.lost_tokens, "token"), counted(self.lost_targets, "target")
        lost = f"losing {tokens} and {targets}"
        kinds = [
            (self.padding_stripped, "Stripped {} that attention_mask marks.", "padding token"),
            (self.eos_appended, "Appended an EOS to {}.", "sample"),
            (self.skipped_rows, f"Skipped {{}}, listed in {SKIPPED}.", "bad row"),
            (self.empty_samples, "Skipped {}.", "empty sample"),
            (self.dropped_samples, f"Dropped {{}}, {lost}.", "overlong sample"),
            (self.truncated_samples, f"Truncated {{}}, {lost}.", "overlong sample"),
            (self.split_samples, "Split {}, losing nothing.", "overlong sample"),
            (self.samples_without_targets, "Found {} with no target.", "sample"),
            (self.filler_packs, "Added {} for ranks that a step has no piece for.", "filler pack"),
        ]
        return [text.format(counted(number, noun)) for number, text, noun in kinds if number]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    plan_id: str
    release: str
    settings: PlanConfig
    token_type: str | None
    counts: Counts
    epoch_steps: list[int]
    cp_sizes: list[int]  # those that occur
    peak_pieces: int | None  # in one pack
    coverage: int  # of each epoch
    tokenizer: str | None  # where to load it from, if packprep tokenized the corpus
    groups: list[Group]
    sources: list[Source]
    shards: list[Shard]

    @property
    def stores_tokens(self) -> bool:
        return not (self.settings.lengths or self.settings.index_only)

    def to_text(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        fields |= {"settings": self.settings.to_json(), "coverage": f"{self.coverage:016x}"}
        return json.dumps(fields | {"checksum": _digest(fields)}, indent=1) + "\n"


def make_plan_id(sources: list[Source], config: PlanConfig, release: str) -> str:
    return _digest([[source.fingerprint for source in sources], config.to_json(), release])


def is_manifest(path: Path) -> bool:
    """Whether packprep wrote this file, in any release."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and {"format_version", "plan_id", "shards"} <= fields.keys()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise PlanError(
                f"{path}: the plan has format version {version!r}, and this release reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade packprep."
            )
        if fields.pop("checksum") != _digest(fields):
            raise damaged(path, "its checksum does not match its content")
        return _parse(fields)
    except (FileNotFoundError, NotADirectoryError):
        raise PlanError(
            f"{folder}: not a plan, as it has no {MANIFEST}. Pass the -o of `packprep plan`."
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(path, f"it cannot be read ({type(error).__name__}: {error})") from None


def damaged(place: object, problem: str) -> PlanError:
    return PlanError(f"{place}: {problem}. The plan is damaged: copy it again, or make it again.")


def _parse(fields: dict[str, Any]) -> Manifest:
    """Version 1 lacks five keys and some settings, whose defaults describe it."""
    manifest = Manifest(
        plan_id=fields["plan_id"],
        release=fields["release"],
        settings=PlanConfig.from_json(fields["settings"]),
        token_type=fields["token_type"],
        counts=Counts(**fields["counts"]),
        epoch_steps=list(fields.get("epoch_steps", [fields["counts"]["steps"]])),
        cp_sizes=list(fields.get("cp_sizes", [fields["settings"]["cp"]])),
        peak_pieces=fields.get("peak_pieces"),
        coverage=int(fields["coverage"], 16),
        tokenizer=fields.get("tokenizer"),
        groups=[Group(**group) for group in fields.get("groups", [_whole(fields["counts"])])],
        sources=[Source(**source) for source in fields["sources"]],
        shards=[Shard(**shard) for shard in fields["shards"]],
    )
    step = 0
    for shard in manifest.shards:
        if not SHARD_NAME.fullmatch(shard.name) or shard.first_step != step:
            raise ValueError(f"the shard {shard.name!r} is out of place")
        step += shard.steps
    if step != manifest.counts.steps:
        raise ValueError("the shards do not hold every step")
    if step != sum(manifest.epoch_steps) or len(manifest.epoch_steps) != manifest.settings.epochs:
        raise ValueError("the epochs do not hold every step")
    return manifest


def _whole(counts: dict[str, int]) -> dict[str, Any]:
    read = {"name": "corpus", "samples": counts["samples_read"], "tokens": counts["tokens_read"]}
    return read | {"planned_samples": counts["samples"], "planned_tokens": counts["tokens"]}


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
