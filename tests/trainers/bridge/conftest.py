import os
from pathlib import Path

from support.jobs import preload

# The process that ranks are forked from does not have pytest's paths.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
os.environ["WANDB_MODE"] = "disabled"
preload("bridge_on_cpu")
