import os

from support.jobs import preload

os.environ.update(AXOLOTL_DO_NOT_TRACK="1", DO_NOT_TRACK="1", WANDB_MODE="disabled")
preload("packprep.runtime.hf.trainer", "axolotl.cli.train")
