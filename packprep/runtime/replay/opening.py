"""Open a plan: the ranks compare their plans and options, and each finds its place in the run."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import accumulate, count
from typing import TYPE_CHECKING, Any

import torch

from packprep import __version__
from packprep.corpus.discovery.search import Paths
from packprep.corpus.vocabulary import Needs
from packprep.errors import ConfigError, PlanError
from packprep.plan.manifest import Bundled, WithImages, read_manifest
from packprep.plan.stored import Plan
from packprep.runtime.distributed.groups import CpGroups
from packprep.runtime.distributed.job import Claims, Job
from packprep.runtime.distributed.meeting import Meeting, hand_down
from packprep.runtime.distributed.messages import Message
from packprep.runtime.distributed.ranks import GivenRanks
from packprep.runtime.distributed.wire import message_of
from packprep.runtime.replay.elastic import resized
from packprep.runtime.replay.options import Options
from packprep.runtime.replay.skips import Skips
from packprep.runtime.replay.state import Parent
from packprep.runtime.replay.tensors import Device, find_device, use_given_device
from packprep.runtime.replay.tree import without_trees
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run
from packprep.storage.files import is_remote, locate
from packprep.storage.names import MANIFEST
from packprep.wording import printable

if TYPE_CHECKING:
    from packprep.runtime.replay.images import ImageLoader

_SKIPS = "the steps to skip"
_broadcast_openings = count()  # of this process


class Setup:
    """What was settled when a reader was opened. A trainer's adapter has it as `reader.setup`.

    One rank can open a reader alone. Ranks that open it together end in the same error, or none.
    """

    plan: Plan  # only on a rank that `reads`
    config: PlanConfig  # that made the plan
    run: Run  # as it runs now: on other ranks than planned, if it `is_resized`
    rank: int  # in the DP and CP group
    skips: Skips

    def __init__(
        self,
        folder: str | os.PathLike[str],
        corpus: Paths | None,
        options: Options,
        given: GivenRanks,
        device: Device,
    ) -> None:
        self.options = options
        self.job = given.job()
        self.reads = self.job.reads or not options.broadcast
        self.opening = Meeting("open")
        use_given_device(device)
        facts = self._learn_facts(lambda: {**options.check(given), **self._open(folder, corpus)})
        self.plan_id: str = facts["the plan"]
        self.config = PlanConfig.from_json(facts["_settings"])
        self.bundles = Bundled(**facts["_bundles"]) if facts["_bundles"] else None
        self.images = WithImages(**facts["_images"]) if facts["_images"] else None
        self.has_trees = bool(self.bundles and self.bundles.tokens_saved)
        is_alone = self.config.scheduler == "unpacked" or self.config.max_samples_per_pack == 1
        self.is_packed = bool(self.bundles or self.images) or not is_alone
        self.needs = Needs(**facts["_needs"])
        self.epoch_ends = list(accumulate(facts["_epoch_steps"]))
        self.steps: int = self.epoch_ends[-1]
        self.samples: int = facts["_samples"]
        self.is_weighted: bool = facts["_is_weighted"]
        self.has_row_weights: bool = facts["_has_row_weights"]
        self.source_names: list[str] = facts["_source_names"]
        self.source_ends = tuple(accumulate(facts["_source_sizes"]))
        self.source_samples: list[int] = facts["_source_samples"]  # in the plan
        self.first_step: int = facts["_first_step"]
        self.parent = Parent(*facts["_parent"]) if facts["_parent"] else None

        self._stage_claims = {"whole_batches=": repr(options.whole_batches)}
        facts |= self.job.agree(
            lambda: self._settle(given, facts["_peak_pieces"], device),
            self._stage_claims,
            self.opening,
        )
        self.claims = {name: value for name, value in facts.items() if not name.startswith("_")}
        cp_sizes = self.run.grid.cp_sizes if self.is_resized else facts["_cp_sizes"]
        trainer_cp = given.groups.cp if given.groups else None
        self.cp_groups = CpGroups(self.job.dp_cp, trainer_cp, cp_sizes)
        self.cp_groups.create_if_all_come(self.opening)

    def agree(self, claim: Callable[[], Claims], *, insist: bool) -> None:
        """Compare these claims and those of the opening, which a late rank may have missed.

        With `insist`, this waits for every rank. Otherwise one rank may call it alone.
        """
        meeting = None if insist else Meeting("agree", waits=self.opening.is_complete())
        self.job.agree(lambda: {**self.claims, **claim()}, self._stage_claims, meeting)

    def _learn_facts(self, claim: Callable[[], Claims]) -> dict[str, Any]:
        """A rank with no copy of the plan must wait for the one that reads, however late it is."""
        job = self.job
        if self.options.broadcast is not True or not (job.tp or job.pp):
            return job.agree(claim, meeting=self.opening)
        number = next(_broadcast_openings)
        found = message_of(lambda: Message(claim()))
        if found.error or "_settings" in found.values:
            hand_down(job.pp, job.tp, number, found)
        facts = job.agree(lambda: found.checked().values, meeting=self.opening)
        known = Message(facts) if "_settings" in facts else None
        return {**hand_down(job.pp, job.tp, number, known).checked().values, **facts}

    def _open(self, folder: str | os.PathLike[str], corpus: Paths | None) -> Claims:
        """A rank that does not read needs no plan, and learns the facts from the others."""
        claims: dict[str, Any] = {"the release of packprep": __version__}
        place = locate(folder)
        if self.reads:
            self.plan = Plan(folder)
            manifest = self.plan.manifest
            self._find_tokens(folder, corpus)
        elif not is_remote(place) and os.path.exists(place / MANIFEST):
            manifest = read_manifest(place)
        else:
            return claims
        claims["the plan"] = manifest.plan_id
        if self.reads:
            claims["whether samples= is given"] = self.options.samples is not None
        peak_pieces = manifest.peak_pieces if self.options.fixed_shapes else 0
        if peak_pieces is None:  # in format 1, only the shards say
            if not self.reads:
                return claims
            peak_pieces = self.plan.peak_pieces()
        parent = manifest.chain[-1] if manifest.chain else None
        return claims | {
            "_samples": manifest.counts.samples,
            "_is_weighted": manifest.is_weighted,
            "_has_row_weights": manifest.has_row_weights,
            "_bundles": manifest.bundles and asdict(manifest.bundles),
            "_images": manifest.images and asdict(manifest.images),
            "_source_names": [printable(source.name) for source in manifest.sources],
            "_source_sizes": [source.samples for source in manifest.sources],
            "_source_samples": [source.planned_samples for source in manifest.sources],
            "_first_step": manifest.first_step,
            "_parent": parent and [parent.plan_id, parent.steps],
            "_peak_pieces": peak_pieces,
            "_settings": manifest.settings.to_json(),
            "_needs": asdict(manifest.needs),
            "_epoch_steps": manifest.epoch_steps,
            "_cp_sizes": manifest.cp_sizes,
        }

    def _find_tokens(self, folder: str | os.PathLike[str], corpus: Paths | None) -> None:
        if self.options.samples is not None:
            if corpus is not None:
                raise ConfigError("samples= and corpus= both say where the tokens are. Pass one.")
            if self.plan.manifest.has_row_weights:
                raise ConfigError(
                    "The plan's rows have weights, which samples= does not give. Leave it out."
                )
            if self.plan.manifest.bundles:
                raise ConfigError(
                    "The plan has bundles, which samples= does not give. Leave it out."
                )
        elif self.plan.manifest.settings.lengths:
            raise PlanError(
                f"{folder}: this plan was made with --lengths and has no tokens to replay. "
                "Make it from the tokenized corpus, or pass reroute=True and samples=."
            )
        else:
            self.plan.find_corpus(corpus)

    def _settle(self, given: GivenRanks, peak_pieces: int, device: Device) -> Claims:
        run = Run.of(self.config)
        planned = run.grid
        self.rank, dp, cp = given.place(planned, self.job, self.options.elastic)
        self.is_resized = (dp, cp) != (planned.dp, planned.cp)
        if cp > 1 and self.has_trees:
            raise ConfigError(without_trees("CP"))
        self.image_loader = self._image_loader(cp)
        if self.is_resized:
            run = resized(run, dp, cp)
        if self.is_resized and self.options.fixed_shapes:
            # Larger packs get more pieces, but never more than the fixed width.
            peak_pieces *= -(-run.grid.largest_capacity // planned.largest_capacity)
            peak_pieces = min(peak_pieces, planned.max_samples_per_pack or peak_pieces)
            run = replace(run, grid=replace(run.grid, max_samples_per_pack=peak_pieces))
        self.run = run
        self.fixed_shape = self.options.fixed_shape(run, peak_pieces)
        self.whole_stages = self.options.whole_stages(self.job, planned)
        self.device = find_device(device)
        has_cp_group = bool(given.groups and given.groups.cp)
        self.skips = Skips.of(self.options.skip_steps, self.steps)
        self.options = replace(self.options, skip_steps=())  # an iterator could not be pickled
        return {
            "the layout": f"DP {dp}, CP {cp}",
            "whether groups= has cp": has_cp_group,
            _SKIPS: str(self.skips),
        }

    def _image_loader(self, cp: int) -> "ImageLoader | None":
        options = self.options
        if self.images is None:
            if options.processor is not None or options.image_root is not None:
                raise ConfigError("The plan has no images. Leave processor= and image_root= out.")
            return None
        if cp > 1 or options.fixed_shapes or options.samples is not None:
            raise ConfigError("A plan with images takes no CP, fixed_shapes=True or samples=.")
        if options.pad_id == self.images.token_id:  # the model would seek an image for it
            self.options = replace(options, pad_id=int(options.pad_id == 0))
        from packprep.runtime.replay.images import ImageLoader

        return ImageLoader(self.images, options.processor, options.image_root)

    def supervised_conflicts(self, whose: str, takes_all: bool = False) -> list[str]:
        """Why a trainer that learns every target must refuse this plan.

        One that `takes_all` runs trees and images.
        """
        unsupervised = self.bundles and self.bundles.unsupervised(whose)
        found = [unsupervised] if unsupervised else []
        if self.images and not takes_all:
            found.append(f"The plan has images, which {whose} model would not get. Use with_plan.")
        if self.has_trees and not takes_all:
            found.append(without_trees(f"{whose[0].upper()}{whose[1:]} attention"))
        return found

    def skip(self, skips: Skips) -> None:
        self.skips = skips
        self.claims = self.claims | {_SKIPS: str(skips)}

    def __getstate__(self) -> dict[str, Any]:
        """For another process, which has neither these groups nor this device."""
        if not self.options.is_direct:
            raise ConfigError(
                "A reader with reroute or broadcast issues collectives, so it cannot run in a "
                "DataLoader's workers or be pickled. Iterate over it directly: it prefetches."
            )
        return vars(self) | {
            "job": Job(),
            "opening": Meeting("open"),
            "cp_groups": CpGroups(None, None, ()),
            "device": torch.device("cpu"),
        }
