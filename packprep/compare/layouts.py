"""The layouts that `compare` ranks. All train the same pieces, with the same work in a step."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from packprep.errors import ConfigError
from packprep.settings.config import PlanConfig
from packprep.settings.flags import flag
from packprep.settings.grid import MAX_SEQ_LEN
from packprep.settings.layers import Settings, make_config, read_cost
from packprep.settings.plan_fields import MICRO_BATCHES, RUN_SETTINGS
from packprep.settings.scan_config import invalid, is_number
from packprep.settings.settings_file import PER_RANK

MOST_STAGES = 16  # that are tried unasked
MOST_GPUS = 2**20

_LIMITS = 32768, 16384, 8192, 4096, 2048, 1024, 512  # tokens on a rank, if none is given
_STEP_LIMIT = 8192
# Larger packs save launches, so only the largest that fit are tried. A pipeline also gains from
# more packs.
_SIZES = 2
_SIZES_IN_PIPELINES = 4

# What a layout may set. Every other setting is the user's.
VARIED = ["seq_len", "dp", "cp", "pp", "vpp", "dynamic_cp", "min_cp", "sync", "micro_batches"]
VARIED += ["max_sample_len", "scheduler"]


@dataclass(frozen=True, kw_only=True)
class Search:
    settings: Settings
    gpus: int
    is_open: bool  # whether --gpus was given, so that there are layouts to choose from
    pinned: Settings  # of dp, cp and pp
    limit: int  # tokens on a rank
    smaller: tuple[int, ...] = ()  # other limits to try, where compare chooses --seq-len
    step_limit: int | None = None  # then, the limit for which --micro-batches counts
    pack: int | None  # every layout's seq_len, or None where it is `limit * cp`
    context: int | None  # where --overlong acts, or None if a layout must hold every sample

    @property
    def ranks(self) -> int:
        """Of DP, CP and PP together."""
        return self.gpus // self.settings.get("tp", 1)

    def layouts(self, longest: int) -> list[PlanConfig]:
        """Those that hold a sample of `longest` tokens, or what --overlong leaves of it."""
        found = self._at_limit(longest)
        for limit in self.smaller:
            with suppress(ConfigError):  # a small pack may not suit the other settings
                found += replace(self, limit=limit)._at_limit(longest)
        return found

    def _at_limit(self, longest: int) -> list[PlanConfig]:
        found: list[PlanConfig] = []
        errors = []
        for pp, sizes in self._shapes().items():
            fitting = [cp for cp in sizes if self._pack(cp) >= self._piece(longest)]
            # Under dynamic CP, --cp says only what the baselines would run with.
            choices = [] if self.settings.get("dynamic_cp") else [(cp, False) for cp in sizes]
            if self.ranks > pp or not choices:
                choices.append(((fitting or sizes[-1:])[0], True))
            for cp, dynamic in choices:
                try:
                    found += self._layout(pp, cp, dynamic, longest)
                except ConfigError as error:
                    errors.append(error)
        if errors and not found and longest == 1:  # then the settings are at fault
            raise errors[0]
        return found

    def _shapes(self) -> dict[int, list[int]]:
        """The CP sizes that can go with each number of stages."""
        shapes = {}
        for pp in _divisors(self.ranks):
            sizes = [
                cp
                for cp in _divisors(self.ranks // pp)
                if self.pinned.items() <= {"dp": self.ranks // pp // cp, "cp": cp, "pp": pp}.items()
                and self._pack(cp) // cp <= self.limit
            ]
            if sizes and (pp <= self._most_stages() or "pp" in self.pinned):
                shapes[pp] = sizes
        return shapes

    def _most_stages(self) -> int:
        model = getattr(self.settings.get("model"), "architecture", None)
        layers = model.layers // self.settings.get("vpp", 1) if model else MOST_STAGES
        return max(min(layers, MOST_STAGES), 1)

    def _pack(self, cp: int) -> int:
        return self.pack or self.limit * cp

    def _piece(self, longest: int) -> int:
        return min(longest, self.context or longest)

    def _layout(self, pp: int, cp: int, dynamic: bool, longest: int) -> Iterator[PlanConfig]:
        """Its config, unless it cannot hold the longest piece or do a step's work exactly."""
        dp = self.ranks // pp // cp
        candidate = {**self.settings, "seq_len": self._pack(cp), "dp": dp, "cp": cp, "pp": pp}
        candidate |= {"dynamic_cp": dynamic, "max_sample_len": None}
        if not dynamic:
            candidate.pop("min_cp", None)
        if not dynamic and cp == 1:
            candidate.pop("cp_exchange", None)
        if "pp" not in self.pinned:  # these describe only one of the two kinds of run
            if pp == 1:
                candidate.pop("vpp", None)
            if pp > 1 or candidate.get("sync") == "pipeline":
                candidate.pop("sync", None)
        if "global_batch_size" not in candidate:
            candidate["micro_batches"], rest = divmod(self._step_tokens(), dp * self._pack(cp))
            if rest:
                return
        if dynamic and dp * self._pack(cp) > MAX_SEQ_LEN:
            candidate["max_sample_len"] = MAX_SEQ_LEN
        config = make_config(candidate)
        config.refuse_any(RUN_SETTINGS, "has no effect on a comparison. Leave it out")
        if self.context is not None and self.context < config.longest_piece:
            config = make_config(candidate | {"max_sample_len": self.context})
        if config.longest_piece >= self._piece(longest):
            yield config

    def _step_tokens(self) -> int:
        """--micro-batches counts for the given --pp, or the nearest, with the least CP."""
        shapes = self._shapes()
        pp = min(shapes, key=lambda pp: abs(pp - self.settings.get("pp", 1)))
        cp = shapes[pp][0]
        dp = self.ranks // pp // cp
        pack = self.step_limit * cp if self.step_limit else self._pack(cp)
        return self.settings.get("micro_batches", MICRO_BATCHES) * dp * pack


def roomiest(configs: list[PlanConfig]) -> list[PlanConfig]:
    """Of layouts that differ only in their packs' size, the first few, which are the largest."""
    seen: Counter[tuple[int, int]] = Counter()
    kept = []
    for config in configs:
        shape = config.pp, 0 if config.dynamic_cp else config.cp
        seen[shape] += 1
        if seen[shape] <= (_SIZES_IN_PIPELINES if config.pp > 1 else _SIZES):
            kept.append(config)
    return kept


def make_search(settings: Settings, typed: Settings, gpus: int | None) -> Search:
    """Without `gpus` the layout is the given one. With it, only typed sizes are kept."""
    if gpus is not None and not (is_number(gpus, Integral) and 1 <= gpus <= MOST_GPUS):
        raise invalid("gpus", f"a whole number from 1 to {MOST_GPUS:,}", gpus)
    settings = {name: value for name, value in settings.items() if name != "scheduler"}
    if "model" in settings:
        settings["model"] = read_cost(settings["model"])
    chooses_size = not settings.keys() & {"seq_len", PER_RANK}
    if chooses_size:
        settings[PER_RANK] = _limit_to_start_from(settings)
    search = _any_layout(settings, typed, int(gpus)) if gpus else _given_layout(settings, typed)
    if chooses_size:
        search = replace(search, pack=None, smaller=_LIMITS[1:], step_limit=_STEP_LIMIT)
    if not search.layouts(1):
        needs = [f"--{name} {size}" for name, size in search.pinned.items()]
        if search.pack:
            needs.append(f"packs of {search.pack:,} with {search.limit:,} tokens a rank")
        raise ConfigError(
            f"No layout of {search.gpus} GPUs has {' and '.join(needs)}. DP, CP, PP and TP must "
            "multiply to --gpus: change one of them."
        )
    return search


def _limit_to_start_from(settings: Settings) -> int:
    if "gpu" not in settings:
        raise ConfigError(
            f"Missing option '--seq-len'. Give it, {flag(PER_RANK)} or a --preset. With --model "
            "and --gpu, compare chooses it."
        )
    if settings.get("overlong", "error") != "error" and "max_sample_len" not in settings:
        raise ConfigError(
            "--overlong needs --max-sample-len while compare chooses --seq-len, so that all "
            "layouts train the same pieces. Give it the model's context."
        )
    return _LIMITS[0]


def _given_layout(settings: dict[str, Any], typed: Settings) -> Search:
    config = make_config(settings, filed=settings.keys() - typed.keys())
    cuts = config.overlong != "error" or config.max_sample_len
    settings.pop(PER_RANK, None)
    return Search(
        settings=settings,
        gpus=config.ranks * config.pp * config.tp,
        is_open=False,
        pinned={"dp": config.dp, "cp": config.cp, "pp": config.pp},
        limit=config.seq_len // config.cp,
        pack=config.seq_len,
        context=config.longest_piece if cuts else None,
    )


def _any_layout(settings: dict[str, Any], typed: Settings, gpus: int) -> Search:
    pack = settings.pop("seq_len") if {"seq_len", PER_RANK} <= settings.keys() else None
    # These alone make a config, which checks them and gives the sizes that follow.
    sizes = "seq_len", PER_RANK, "dp", "cp", "tp", "pp", "sequence_parallel", "pad_multiple"
    given = make_config({name: settings[name] for name in sizes if name in settings})
    if gpus % given.tp:
        raise ConfigError(f"--gpus {gpus} is not a multiple of --tp {given.tp}. Make it one.")
    context = settings.get("max_sample_len")
    if context is None and pack is not None:
        context = pack - pack % given.pack_alignment
    elif context is None and settings.get("overlong", "error") != "error":
        context = given.capacity
    settings.pop(PER_RANK, None)
    return Search(
        settings=settings,
        gpus=gpus,
        is_open=True,
        pinned={name: typed[name] for name in ("dp", "cp", "pp") if name in typed},
        limit=given.seq_len // given.cp,
        pack=pack,
        context=context,
    )


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
