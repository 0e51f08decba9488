"""From what `--model` names to the cost of a length."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from packprep.costs.encoder import count_encoder
from packprep.costs.model.cost_file import is_cost_file, parse_cost_file
from packprep.costs.model.counting import count_architecture
from packprep.costs.model.limits import read_limits
from packprep.costs.model.lookup import home_of, is_on_hub, load
from packprep.costs.model_cost import ModelCost
from packprep.errors import ConfigError

__all__ = ["is_on_hub", "read_model"]


def read_model(source: str | os.PathLike[str] | Mapping[str, Any]) -> ModelCost:
    """`source` is a config.json, its folder, its hub name or its fields, or a cost file."""
    if isinstance(source, Mapping):
        place = "--model"
        fields = source
    elif isinstance(source, str | os.PathLike):
        place, fields = load(source)
    else:
        raise ConfigError(
            "--model must be a config.json, its folder, a hub name, a cost file or a dict, not "
            f"{type(source).__name__}. For a transformers config, pass config.to_dict()."
        )
    if is_cost_file(fields):
        return parse_cost_file(fields, place)
    name, architecture = count_architecture(fields, place)
    return replace(
        ModelCost.counted(name, architecture),
        limits=read_limits(fields, home_of(source)),
        encoder=count_encoder(fields.get("vision_config"), architecture.token_work),
    )
