"""Import Megatron-Bridge without the GPU libraries that it imports and these tests never call."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

ABSENT = {"transformer_engine", "modelopt", "fla"}


class _Anything(type):
    """A class that can be a base, a function that gives None, or a namespace of more."""

    def __call__(cls, *_, **__):
        return None

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT:
            return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(_Anything("module", (), {}), name)


# Megatron-Core looks for the same libraries, and must first have found them missing.
import_module("megatron.training")
_layers = import_module("megatron.core.extensions.transformer_engine")
_layers.TEDotProductAttention = type("TEDotProductAttention", (), {})  # Bridge extends it

sys.meta_path.append(_StandIns())
import_module("megatron.bridge.training.gpt_step")
import_module("megatron.bridge.training.pretrain")
