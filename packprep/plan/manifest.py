"""`manifest.json`: what a plan is, and which shards belong to it."""

import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from packprep.branches import LABEL
from packprep.corpus.reading import CorpusFile, LeftOut, Reading
from packprep.corpus.samples import WEIGHT
from packprep.corpus.vocabulary import Needs
from packprep.errors import PlanError
from packprep.settings.config import PlanConfig
from packprep.settings.scan_config import join_later, split_later
from packprep.storage.durable import digest, record_text
from packprep.storage.files import file_size, is_remote, open_file
from packprep.storage.names import MANIFEST, PACKS, SKIPPED
from packprep.wording import counted

FORMAT_VERSION = 3
PLAIN_VERSION = 2  # of a plan that uses nothing of the later one
SHARD_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,20}\.arrow")
MAX_MANIFEST = 2**28  # bytes: over a million shards
_HASH = re.compile(r"[0-9a-f]{16}")
# On disk, the sources are called groups and the files are called sources.
_STORED_NAMES = {"sources": "groups", "files": "sources"}

Int64 = Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**40)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Hash = Annotated[str, msgspec.Meta(pattern=rf"\A{_HASH.pattern}\Z")]
Time = Annotated[float, msgspec.Meta(ge=1e-30, le=1e60)]
Text = Annotated[str, msgspec.Meta(pattern="^[^\0]*$")]  # no path may hold a NUL


# With slots, these pickle without their fields' names, which keeps a reader small for its workers.
@dataclass(frozen=True, kw_only=True, slots=True)
class Source:
    """The files of one of the corpus's paths, which a blend weighs as one."""

    name: str
    samples: int
    tokens: int
    planned_samples: int  # each repeat counts
    planned_tokens: int
    usable_samples: int | None = None  # those that are not empty, skipped or dropped


@dataclass(frozen=True, kw_only=True, slots=True)
class Shard:
    name: str
    first_step: int
    steps: int
    packs: int
    size: Int64
    index_checksum: str
    checksum: str | None = None  # of the whole file; version 1 has none


@dataclass(frozen=True, kw_only=True, slots=True)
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
        lost = (
            f"losing {counted(self.lost_tokens, 'token')} "
            f"and {counted(self.lost_targets, 'target')}"
        )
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


@dataclass(frozen=True, kw_only=True, slots=True)
class Simulated:
    """Of all steps. Times are those of the mean device, in the unit of the cost model."""

    time: Time
    busy: Time
    useful: Time
    peak_tokens: Positive  # on a rank
    peak_waves: Positive  # in a step
    baselines: dict[str, Time]  # the same pieces, packed in other ways


@dataclass(frozen=True, kw_only=True, slots=True)
class Link:
    """An earlier plan of the same run, and how much of it was trained."""

    plan_id: Hash
    path: Text
    steps: Count
    tokens: Count


@dataclass(frozen=True, kw_only=True, slots=True)
class Stage:
    """A plan's place in a run that changes."""

    chain: list[Link]  # oldest first
    history: Hash | None  # that file's checksum. A holdout has none.
    is_blend: bool  # also if it is the rest of one
    most_uses: Count  # of any sample
    held_out: Count  # samples of this corpus
    holdout_of: Hash | None  # the plan that this one is the holdout of


@dataclass(frozen=True, kw_only=True, slots=True)
class Bundled:
    """Of a plan whose pieces are branches."""

    tokens_saved: Count  # by sharing, over all steps
    parted: Count  # bundles of the corpus whose branches `--overlong split` put in several packs
    values: list[Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]]  # their names
    incomplete: list[str]  # those of them that some branch lacks
    are_pairs: bool
    has_repeats: bool  # whether a slot may be a target of several branches

    def unsupervised(self, whose: str) -> str | None:
        """Why a trainer that learns every target must refuse the plan, if it must."""
        judged = [name for name in self.values if name in (LABEL, "reward", "advantage")]
        if not judged:
            return None
        what = "preference pairs" if self.are_pairs else f"answers with a {judged[0]}"
        remedy = "--column chosen" if self.are_pairs else "only the good answers, and no such key"
        return (
            f"The plan holds {what}, and {whose} loss would teach every answer as a good one. Use "
            "TRL's DPOTrainer, KTOTrainer or RewardTrainer, or batch.branch_sums, or plan "
            f"{remedy}."
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class WithImages:
    count: Count  # over all steps
    tokens: Count
    root: Text  # the folder that their paths are relative to
    processor: Text  # where to load it from
    kind: str  # its class
    min_pixels: Positive | None
    max_pixels: Positive | None
    token_id: Count
    stand_in_tokens: Annotated[int, msgspec.Meta(gt=0, le=2**24)]
    rule: str | None = None  # a hash of how the processor sizes images


@dataclass(frozen=True, kw_only=True, slots=True)
class Manifest:
    plan_id: str
    release: str
    settings: PlanConfig
    token_type: str | None
    counts: Counts
    epoch_steps: list[int]
    cp_sizes: list[int]  # those that occur
    peak_pieces: int | None  # in one pack
    coverage: int  # of each epoch, or with a `stage` of the whole plan
    tokenizer: Text | None  # where to load it from, if packprep tokenized the corpus
    vocabulary: str | None  # a hash of that tokenizer's
    largest_token: Int64 | None  # in the corpus
    longest_piece: Int64 | None
    reading: Reading | None
    left_out: list[LeftOut]
    simulated: Simulated | None
    sources: list[Source]
    files: list[CorpusFile]
    shards: list[Shard]
    stage: Stage | None = None
    has_row_weights: bool = False  # whether some row or turn has a weight
    bundles: Bundled | None = None
    images: WithImages | None = None

    @property
    def has_trees(self) -> bool:
        return bool(self.bundles and self.bundles.tokens_saved)

    @property
    def branch_tokens(self) -> int:
        """With each shared one counted for every branch."""
        return self.counts.tokens + (self.bundles.tokens_saved if self.bundles else 0)

    @property
    def chain(self) -> list[Link]:
        return self.stage.chain if self.stage else []

    @property
    def first_step(self) -> int:
        """The run's count of steps at this plan's step 0."""
        return sum(link.steps for link in self.chain)

    @property
    def is_blend(self) -> bool:
        return self.stage.is_blend if self.stage else self.settings.blends

    @property
    def is_weighted(self) -> bool:
        """Whether targets differ in how much they count."""
        has_repeats = bool(self.bundles and self.bundles.has_repeats)
        return self.has_row_weights or self.settings.loss_mean == "sample" or has_repeats

    @property
    def extra_columns(self) -> tuple[str, ...]:
        """Those with a value for each token, beside the ids and the mask."""
        return self.settings.keep_columns + (WEIGHT,) * self.has_row_weights

    @property
    def format_version(self) -> int:
        is_plain = not (self.stage or self.is_weighted or self.bundles or self.images)
        # Release 0.2 could not find these tokens.
        if self.settings.index_only and any(
            f.probe and f.format == "datatrove" for f in self.files
        ):
            is_plain = False
        return PLAIN_VERSION if is_plain else FORMAT_VERSION

    @property
    def stores_tokens(self) -> bool:
        return not (self.settings.lengths or self.settings.index_only)

    @property
    def needs(self) -> Needs:
        return Needs(
            largest_token=self.largest_token,
            longest_piece=self.longest_piece,
            vocabulary=self.vocabulary,
            tokenizer=self.tokenizer,
        )

    def to_text(self) -> str:
        stored: dict[str, Any] = {"format_version": self.format_version}
        for name, value in asdict(replace(self, reading=None, files=[])).items():
            stored[_STORED_NAMES.get(name, name)] = value
        stored[_STORED_NAMES["files"]] = list(map(vars, self.files))  # far quicker than asdict
        if self.format_version == PLAIN_VERSION:
            del stored["stage"], stored["has_row_weights"], stored["bundles"], stored["images"]
        stored |= split_later(self.settings.to_json())
        stored["coverage"] = f"{self.coverage:016x}"
        stored["reading"] = self.reading and self.reading.to_json()
        return record_text(stored)


def make_plan_id(files: list[CorpusFile], config: PlanConfig, release: str) -> str:
    # These count as their defaults: the fingerprints cover them, and some may be paths.
    covered = "tokenizer", "chat_template", "trust_remote_code", "targets", "ignore_keys", "quoting"
    settings = config.to_json() | {name: getattr(PlanConfig, name) for name in covered}
    for name in "after", "processor", "image_root":  # paths too. The caller adds what they hold.
        settings.pop(name, None)
    settings.pop("reference_tokenizer", None)  # the ids are the same
    return digest([[file.fingerprint for file in files], settings, release])


def is_manifest(path: Path) -> bool:
    """Whether packprep wrote this file, in any release."""
    try:
        stored = json.loads(_read(path))
    except (OSError, ValueError, RecursionError, PlanError):
        return False
    return isinstance(stored, dict) and {"format_version", "plan_id", "shards"} <= stored.keys()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        text = _read(path)
    except (FileNotFoundError, NotADirectoryError):
        raise PlanError(
            f"{folder}: not a plan, as it has no {MANIFEST}. Pass the -o of `packprep plan`."
        ) from None
    except OSError as error:
        raise unreachable(error) from error
    return parse_manifest(text, path)


def parse_manifest(text: bytes, place: object) -> Manifest:
    """A checksum shows only that a file is as someone wrote it, so its values are checked too."""
    try:
        stored = json.loads(text)  # msgspec would refuse a file's name that is not UTF-8
        version = stored["format_version"]
        if type(version) is not int or version < 1:
            raise ValueError("format_version is not a version")
        if version > FORMAT_VERSION:
            raise PlanError(
                f"{place}: the plan has format version {version}, and this release reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade packprep."
            )
        if stored.pop("checksum") != digest(stored):
            raise damaged(place, "its checksum does not match its content")
        manifest = _parse(stored)
        for problem in _contradictions(manifest):
            raise damaged(place, problem)
        return manifest
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        cause = repr(f"{type(error).__name__}: {error}"[:300])[1:-1]  # it may quote the file
        raise damaged(place, f"it cannot be read ({cause})") from None


def damaged(place: object, problem: str) -> PlanError:
    return PlanError(f"{place}: {problem}. The plan is damaged: copy it again, or make it again.")


def unreachable(error: OSError) -> PlanError:
    return PlanError(f"The plan cannot be read: {error}. Check the path and your access to it.")


def _read(path: Path) -> bytes:
    size = file_size(path)
    if not is_remote(path) and not path.is_file():  # a pipe or a device would never end
        raise damaged(path, "it is not a regular file")
    if size > MAX_MANIFEST:
        raise damaged(path, f"it has {size:,} bytes, and the limit is {MAX_MANIFEST:,}")
    with open_file(path) as file:
        return file.read()


def _parse(stored: dict[str, Any]) -> Manifest:
    if not isinstance(stored["settings"], dict) or not _HASH.fullmatch(stored["coverage"]):
        raise ValueError("its settings or its coverage are of the wrong kind")
    settings = PlanConfig.from_json(join_later(stored))
    stored = _defaults(_typed(stored, "counts", Counts), settings) | stored
    parsed: dict[str, Any] = {
        "settings": settings,
        "coverage": int(stored["coverage"], 16),
        "reading": Reading.from_json(stored["reading"]) if stored.get("reading") else None,
    }
    for field in fields(Manifest):
        if field.name not in parsed:
            key = _STORED_NAMES.get(field.name, field.name)
            parsed[field.name] = _typed(stored, key, field.type)
    return Manifest(**parsed)


def _defaults(counts: Counts, settings: PlanConfig) -> dict[str, Any]:
    """For the keys that the plans of earlier releases lack."""
    whole_corpus = Source(
        name="corpus",
        samples=counts.samples_read,
        tokens=counts.tokens_read,
        planned_samples=counts.samples,
        planned_tokens=counts.tokens,
    )
    unknown = ["peak_pieces", "tokenizer", "vocabulary", "largest_token", "longest_piece"]
    return dict.fromkeys(unknown) | {
        "simulated": None,
        "stage": None,
        "bundles": None,
        "images": None,
        "has_row_weights": False,
        "epoch_steps": [counts.steps],
        "cp_sizes": [settings.cp],
        "left_out": [],
        "groups": [whole_corpus],
    }


def _typed(stored: dict[str, Any], key: str, kind: Any) -> Any:
    """`stored[key]` as this type. An error names the innermost value that does not fit."""
    value = stored[key]
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        path = str(error).partition(" - at `$")[2]  # such as "[0].steps`"
        for part in re.findall(r"\w+", path):
            value = value[int(part) if part.isdigit() else part]
            key = key if part.isdigit() else part
        raise ValueError(f"{key} cannot be {reprlib.repr(value)}: {error}") from None


def _contradictions(manifest: Manifest) -> Iterator[str]:
    config = manifest.settings
    counts = manifest.counts
    if not _HASH.fullmatch(manifest.plan_id):
        yield "its plan_id is not a hash"
    parts_with_counts: list[Any] = [counts, *manifest.files, *manifest.sources]
    for part in parts_with_counts:
        for name in part.__dataclass_fields__:
            value = getattr(part, name)
            if isinstance(value, int) and value < 0:
                yield "it has a negative count"
            if (isinstance(value, int) and value >= 2**63) or "\0" in str(value):
                yield f"{name} cannot be {reprlib.repr(value)}"
    step = 0
    for shard in manifest.shards:
        if not SHARD_NAME.fullmatch(shard.name):
            yield f"{reprlib.repr(shard.name)} is not the name of a shard in {PACKS}/"
        if shard.first_step != step or not 0 < shard.steps <= shard.packs <= shard.size:
            yield f"the shard {shard.name} is out of place"
        step += shard.steps
    if not 0 < step == counts.steps or counts.packs != sum(s.packs for s in manifest.shards):
        yield "the shards do not hold every step and pack"
    epochs = manifest.epoch_steps
    has_all_epochs = len(epochs) == config.epochs or manifest.chain
    if step != sum(epochs) or not has_all_epochs or min(epochs) < 1:
        yield "the epochs do not hold every step"
    if manifest.token_type not in ((None,) if config.lengths else ("uint16", "int32")):
        yield "its token_type is not possible"
    if not manifest.cp_sizes or not set(manifest.cp_sizes) <= set(config.cp_sizes):
        yield "its cp_sizes do not match its settings"
    room = config.largest_capacity
    least = counts.samples or len(manifest.chain) > 0  # a plan may only finish begun samples
    if not 0 < least <= counts.pieces <= counts.tokens <= counts.packs * room:
        yield "its counts of samples, pieces, tokens and packs do not match"
    if counts.loss_tokens > manifest.branch_tokens or counts.filler_packs >= counts.packs:
        yield "it counts too many targets or fillers"
    peak = manifest.peak_pieces
    if peak is not None and not 0 < peak <= min(counts.pieces, room):
        yield "its peak_pieces is not possible"
    for parts in manifest.files, manifest.sources:
        if not 0 < counts.samples_read == sum(part.samples for part in parts):
            yield "its sources do not hold every sample"
