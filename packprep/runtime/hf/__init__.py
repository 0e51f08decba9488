"""Adapters for Hugging Face transformers and TRL."""

from packprep.runtime.required import require

require("transformers", "transformers accelerate")
