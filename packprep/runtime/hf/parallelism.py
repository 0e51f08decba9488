"""Accelerate's two kinds of context parallelism, with our exchange in place of theirs.

Theirs cut a row themselves, and under sdpa they attend across all its samples.
"""

from typing import Any


def take_over_cp(trainer: Any) -> dict[str, Any]:
    """Returns the reader's options. The reader checks the size against the plan's."""
    accelerator = trainer.accelerator
    config = getattr(accelerator, "parallelism_config", None)
    if getattr(config, "sp_size", 1) > 1:
        assert config
        # DeepSpeed shards over all ranks in any case. It need not know that they share packs.
        if config.tp_size == 1:
            accelerator.state.parallelism_config = None
            accelerator.state.device_mesh = None
        trainer.model_accepts_loss_kwargs = True  # it is tried before the first step
        return {"cp_size": config.sp_size, "cp_layout": "contiguous"}
    if getattr(config, "cp_size", 1) > 1:
        assert config
        # FSDP keeps the mesh. This method would only hook each layer to drop its mask.
        accelerator._prepare_cp = _unchanged
        return {"cp_size": config.cp_size}
    return {}


def _unchanged(*prepared: Any) -> tuple[Any, ...]:
    return prepared
