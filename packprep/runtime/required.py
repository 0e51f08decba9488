"""An adapter's library, which is no dependency of ours."""

from importlib.util import find_spec


def require(module: str, install: str | None = None) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. Run: pip install {install or module}",
            name=module,
        )
