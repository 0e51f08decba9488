"""Train on a plan with transformers' Trainer, or with one of TRL's trainers."""

from importlib import import_module

from transformers import Trainer

from packprep.errors import ConfigError
from packprep.runtime.hf.losses import Supervised
from packprep.runtime.hf.planned import OnPlan
from packprep.runtime.hf.preferences.trainers import Dpo, Kto, Reward

_BY_TRL_CLASS: dict[str, type[OnPlan]] = {
    "DPOTrainer": Dpo,
    "KTOTrainer": Kto,
    "RewardTrainer": Reward,
}


def with_plan(trainer_class: type[Trainer]) -> type[Trainer]:
    """A subclass that takes `plan=` instead of `train_dataset=`. See `docs/hugging-face.md`."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise ConfigError(f"with_plan takes a Trainer class, not {trainer_class!r}.")
    names = [kind.__name__ for kind in trainer_class.__mro__ if kind.__module__.startswith("trl.")]
    on_plan = next((_BY_TRL_CLASS[name] for name in names if name in _BY_TRL_CLASS), Supervised)
    if on_plan is not Supervised and not _has_fused_head():
        raise ConfigError(
            f"with_plan({trainer_class.__name__}) needs a release of TRL with a fused head, such "
            "as 1.20. Upgrade it."
        )
    name = f"Planned{trainer_class.__name__}"
    return type(name, (on_plan, trainer_class), {"__module__": __name__})


def _has_fused_head() -> bool:
    """Earlier releases lay out the inputs of their losses in other ways."""
    return hasattr(import_module("trl.trainer.utils"), "add_fused_lm_head")
