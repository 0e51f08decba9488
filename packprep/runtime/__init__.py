"""Replay a plan in a trainer, or schedule online. The only importer of torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "Replaying a plan needs PyTorch, which is not installed. Run: pip install torch",
        name="torch",
    )

if TYPE_CHECKING:
    from packprep.runtime.online import wrap_data_iterator

__all__ = ["wrap_data_iterator"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'packprep.runtime' has no attribute {name!r}")
    from packprep.runtime.online import wrap_data_iterator  # this loads the planner

    return wrap_data_iterator
