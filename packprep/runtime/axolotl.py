"""Train on a plan with axolotl. Its config names `PlanPlugin`, and the plan as `packprep_plan`."""

import math
from collections.abc import Iterator
from typing import Any

from packprep.errors import ConfigError
from packprep.plan.stored import Plan
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.required import require

require("axolotl")

from axolotl.integrations.base import BasePlugin  # noqa: E402
from pydantic import BaseModel  # noqa: E402

__all__ = ["PlanPlugin"]

_DATA = "The plan gives the training data"
_TARGETS = "The targets come from the masks in the plan's corpus"
_LOSS = "The plan is for next-token training"
_REFUSED = {
    "datasets": _DATA,
    "pretraining_dataset": _DATA,
    "val_set_size": "Evaluation takes test_datasets",
    "sample_packing": "The plan is already packed",
    "batch_flattening": "The plan is already packed",
    "curriculum_sampling": "The plan sets the order",
    "train_on_inputs": _TARGETS,
    "rl": _LOSS,
    "reward_model": _LOSS,
    "process_reward_model": _LOSS,
}


class PlanArgs(BaseModel):
    packprep_plan: str
    packprep_eval_plan: str | None = None
    packprep_skip_steps: list[int] | None = None


class PlanPlugin(BasePlugin):
    def register(self, cfg: Any) -> None:
        """Before axolotl checks the config, which insists on datasets."""
        if not cfg.get("packprep_plan"):
            raise ConfigError("The config names packprep's plugin and no plan. Add packprep_plan.")
        if cfg.get("packprep_eval_plan"):  # axolotl evaluates only if it has these
            named = [{"path": cfg["packprep_eval_plan"]}]
            if cfg.get("test_datasets") not in (None, named):
                raise ConfigError("packprep_eval_plan and test_datasets are both set. Keep one.")
            cfg["test_datasets"] = named
        stand_in = cfg.get("test_datasets") or [{"path": cfg["packprep_plan"]}]
        is_registered = cfg.get("datasets") == stand_in
        refuse(_conflicts({**cfg, "datasets": None} if is_registered else cfg))
        cfg["datasets"] = stand_in

    def get_input_args(self) -> str:
        return f"{__name__}.{PlanArgs.__name__}"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> Any:
        from axolotl.common.datasets import TrainDatasetMeta, load_datasets

        from packprep.runtime.hf.planned import stand_in_dataset

        unused = stand_in_dataset()
        evaluation = unused if cfg.packprep_eval_plan else None
        if cfg.test_datasets and not cfg.packprep_eval_plan:
            evaluation = load_datasets(cfg=cfg).eval_dataset
        manifest = Plan(cfg.packprep_plan).manifest
        earlier = manifest.first_step if cfg.resume_from_checkpoint else 0
        steps = earlier + math.ceil(manifest.counts.steps * cfg.num_epochs)
        return TrainDatasetMeta(unused, evaluation, min(steps, cfg.max_steps or steps))

    def get_trainer_cls(self, cfg: Any) -> type:
        from axolotl.core.trainers import AxolotlTrainer

        from packprep.runtime.hf.trainer import with_plan

        planned: Any = with_plan(AxolotlTrainer)

        class PlannedAxolotlTrainer(planned):
            def __init__(self, *, train_dataset: Any, data_collator: Any, **others: Any) -> None:
                # axolotl turns this off, which would make the loss a mean of the ranks' means.
                others["args"].average_tokens_across_devices = True
                others["args"].max_steps = cfg.max_steps or -1  # axolotl's own is an estimate
                if cfg.packprep_eval_plan:
                    others["eval_dataset"] = cfg.packprep_eval_plan
                options = {"skip_steps": cfg.packprep_skip_steps or ()}
                super().__init__(plan=cfg.packprep_plan, reader_options=options, **others)

        return PlannedAxolotlTrainer


def _conflicts(cfg: Any) -> Iterator[str]:
    for name, reason in _REFUSED.items():
        if cfg.get(name):
            yield f"{name} would have no effect. {reason}. Leave it out."
    if (cfg.get("context_parallel_size") or 1) > 1:
        yield "context_parallel_size would cut packs again. Leave it out, and plan with --cp."
    manifest = Plan(cfg["packprep_plan"]).manifest
    longest = manifest.longest_piece or manifest.settings.longest_piece
    if (cfg.get("sequence_len") or longest) < longest:
        yield (
            f"sequence_len does not cut the plan's pieces, which have up to {longest:,} tokens. "
            f"Raise it, or plan with --max-sample-len {cfg['sequence_len']}."
        )
