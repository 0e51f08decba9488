"""Train on a plan with transformers' Trainer or TRL's SFTTrainer."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from packprep.errors import ConfigError, PlanError
from packprep.runtime.hf.attention import use_packed_attention
from packprep.runtime.hf.settings import argument_conflicts, trainer_conflicts
from packprep.runtime.leaks import samples_stay_apart
from packprep.runtime.reader import PackedReader
from packprep.wording import counted

_log = logging.getLogger("packprep")
_STEP = "packprep_step"


def with_plan(trainer_class: type[Trainer]) -> type[Trainer]:
    """A subclass that takes `plan=` instead of `train_dataset=`. See `docs/hugging-face.md`."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise ConfigError(f"with_plan takes a Trainer class, not {trainer_class!r}.")

    class Planned(_Planned, trainer_class):
        pass

    Planned.__name__ = Planned.__qualname__ = f"Planned{trainer_class.__name__}"
    return Planned


class _Planned(Trainer):
    """One item of its loader is a whole step, so steps can differ in their micro-batches."""

    def __init__(
        self,
        *arguments: Any,
        plan: str | os.PathLike[str],
        reader_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        from datasets import Dataset as Rows

        if keywords.get("train_dataset") is not None:
            raise ConfigError("plan= and train_dataset= both give the data. Pass only the plan.")
        args = keywords.get("args", arguments[1] if len(arguments) > 1 else None)
        _refuse(argument_conflicts(args) if args else ())
        # SFTTrainer insists on a dataset to prepare. It is never trained on.
        keywords["train_dataset"] = Rows.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
        super().__init__(*arguments, **keywords)
        self.args.per_device_train_batch_size = self._train_batch_size = 1
        self.reader = PackedReader(plan, **(reader_options or {}))
        _refuse(trainer_conflicts(self, self.reader.config))
        self.add_callback(PlanState(self.reader.state_dict()))
        self._checked = False

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True and os.path.isdir(self.args.output_dir or ""):
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not isinstance(folder, bool):
            self._check_checkpoint(Path(folder) / "trainer_state.json")
        self._checked = False
        self._warn_of_replays()
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _warn_of_replays(self) -> None:
        """The Trainer's default is three epochs, also of a plan that holds a whole run."""
        steps, epochs, name = len(self.reader), self.args.num_train_epochs, "num_train_epochs"
        if self.args.max_steps > 0:
            epochs, name = self.args.max_steps / steps, "max_steps"
        if epochs > 1:
            _log.warning(
                f"{name}={getattr(self.args, name):g} runs the plan's {counted(steps, 'step')} "
                f"{epochs:.3g} times, in the same order. Set num_train_epochs=1 and leave "
                "max_steps out, and set the run's length in the plan, with --epochs or a total."
            )

    def _check_checkpoint(self, path: Path) -> None:
        """The Trainer skips as many steps as it has done, which is right only on the same plan."""
        try:
            state = json.loads(path.read_bytes())["stateful_callbacks"][PlanState.__name__]
            self.reader.load_state_dict(state["args"]["reader"])
        except (OSError, ValueError, LookupError, TypeError):
            raise PlanError(
                f"{path} is not from a run on a plan, so the step to go on from is unknown. To "
                "start from its weights, load them as the model and do not resume."
            ) from None

    def get_train_dataloader(self) -> DataLoader:
        # The accelerator must not shard it again. Its own generator leaves the global one alone.
        return DataLoader(
            _Steps(self.reader), collate_fn=itemgetter(0), generator=torch.Generator()
        )

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        step, total = inputs[_STEP], torch.zeros((), device=self.args.device)
        if not self._checked:
            self._check_model(model)
        targets = torch.tensor(max(step.loss_tokens, 1), device=self.args.device)
        self.current_gradient_accumulation_steps = len(step)  # auxiliary losses are means over them
        for number, batch in enumerate(step, 1):
            waits = number < len(step) and isinstance(model, DistributedDataParallel)
            packed = {**batch.as_hf(), "num_items_in_batch": targets}
            with model.no_sync() if waits else nullcontext():
                total += super().training_step(model, packed, targets)
        return total

    def _check_model(self, model: Any) -> None:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                if (
                    module.config._attn_implementation == "sdpa"
                    and module._supports_attention_backend
                ):
                    use_packed_attention(module)
                break
        with self.compute_loss_context_manager():
            apart = samples_stay_apart(model, device=self.args.device)
        if not apart and not self._one_piece_a_pack():
            raise ConfigError(
                "In this model the samples of a pack see each other, so training would be silently "
                "wrong. Use another attention implementation, or plan with --scheduler unpacked."
            )
        self._checked = True

    def _one_piece_a_pack(self) -> bool:
        config = self.reader.config
        return config.scheduler == "unpacked" or config.max_samples_per_pack == 1


class _Steps(Dataset):
    def __init__(self, reader: PackedReader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The Trainer counts tokens and FLOPs by `input_ids`."""
        step = self._reader[index]
        real = torch.cat([~batch.padding_mask for batch in step])[None]
        tokens = torch.cat([batch.tokens for batch in step])[None]
        return {_STEP: step, "input_ids": tokens, "attention_mask": real}


class PlanState(TrainerCallback, ExportableState):
    """Puts the plan's identity into every checkpoint's trainer_state.json, under this name."""

    def __init__(self, reader: Mapping[str, Any]) -> None:
        self.reader = dict(reader)

    def state(self) -> dict[str, Any]:
        return {"args": {"reader": self.reader}, "attributes": {}}


def _refuse(conflicts: Iterable[str]) -> None:
    if found := list(conflicts):
        raise ConfigError("\n".join(found))
