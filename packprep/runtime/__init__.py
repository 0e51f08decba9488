"""Replay a plan in a trainer. The only importer of torch."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "Replaying a plan needs PyTorch, which is not installed. Run: pip install torch",
        name="torch",
    )
