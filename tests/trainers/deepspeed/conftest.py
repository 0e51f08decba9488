import os

from support.jobs import preload

os.environ["DS_ACCELERATOR"] = "cpu"
preload("packprep.runtime.hf.trainer", "deepspeed")
