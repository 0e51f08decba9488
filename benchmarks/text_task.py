"""The text and the model of the training benchmarks. Nothing is downloaded."""

import ast
import warnings
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from packprep.corpus.stdlib import read_stdlib
from packprep.runtime import use_packed_attention


def definitions(tokens: int, longest: int) -> list[bytes]:
    """Random top-level functions and classes of Python's standard library, cut to `longest`."""
    found = []
    with warnings.catch_warnings(action="ignore"):
        for file in read_stdlib():
            try:
                nodes, lines = ast.parse(file).body, file.splitlines(keepends=True)
            except SyntaxError:
                continue
            kept = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
            found += [b"".join(lines[node.lineno - 1 : node.end_lineno])[:longest] for node in kept]
    found = sorted(set(found))
    found = [found[i] for i in np.random.default_rng(0).permutation(len(found))]
    return found[: np.searchsorted(np.cumsum(list(map(len, found))), tokens)]


def tiny_llama(seed: int = 0) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    use_packed_attention(model)
    return model
