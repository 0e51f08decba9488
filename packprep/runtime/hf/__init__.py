"""Adapters for Hugging Face transformers and TRL."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "This needs transformers, which is not installed. Run: pip install transformers accelerate",
        name="transformers",
    )
