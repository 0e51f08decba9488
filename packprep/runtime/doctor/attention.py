"""Whether an attention kernel gives a pack the gradients of its samples, run alone."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from packprep.costs.calibration.miniature import miniature_of, text_fields
from packprep.costs.model.counting import count_architecture
from packprep.costs.model.lookup import load
from packprep.errors import ConfigError
from packprep.runtime.checks.leaks import logits_for, pack_of, samples_stay_apart
from packprep.runtime.doctor.findings import Check, NotRun

_ENGINE = "transformer_engine"
_MODULES = {  # of the kernels that are tried if they are installed
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    _ENGINE: _ENGINE,
}
_LENGTHS = 37, 1, 130, 64, 19  # on both sides of the kernels' block sizes
_HEADS = 4
_HEAD_WIDTH = 64
_TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": _HEADS * _HEAD_WIDTH,
    "intermediate_size": 256,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 256,
}
_MOST_WEIGHTS = {"cpu": 4e8, "other": 4e9}
# As shares of the gradient's norm. Samples that see each other give about 1.
_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def checks(kernels: Sequence[str], model: str | None, device: torch.device) -> dict[str, Check]:
    """By default sdpa, and on a GPU the kernels that are installed."""
    if not kernels:
        installed = [name for name, module in _MODULES.items() if find_spec(module)]
        kernels = ["sdpa", *(installed if device.type == "cuda" else [])]
    given = load(model) if model is not None else None
    return {
        f"attention: {kernel}": partial(_check_engine, device)
        if kernel == _ENGINE
        else partial(_check_model, kernel, given, device)
        for kernel in kernels
    }


def _check_model(kernel: str, given: tuple[str, Any] | None, device: torch.device) -> str:
    """As `with_plan` would run it, with random weights."""
    if not find_spec("transformers"):
        raise NotRun("transformers is not installed")
    import transformers

    from packprep.runtime.hf.readiness import adapt

    fields = _miniature(*given, device) if given else _TINY_LLAMA
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=_dtype_on(device), attn_implementation=kernel
        )
    adapt(model.eval())
    if not samples_stay_apart(model):
        raise ConfigError(f"In {config.model_type}, the samples of a pack see each other.")
    samples = torch.randint(3, 99, (sum(_LENGTHS),)).split(_LENGTHS)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def outputs(pieces: Sequence[int]) -> torch.Tensor:
        return logits_for(model, pack_of([samples[n] for n in pieces], device).as_hf())[0]

    return f"{config.model_type}, {_compare(outputs, weights)}"


def _miniature(place: str, fields: Any, device: torch.device) -> dict[str, Any]:
    """The fewest of the model's layers that have attention, at their real width."""
    name, whole = count_architecture(fields, place)
    smallest = miniature_of(text_fields(fields, name), whole, most_weights=0)
    most = _MOST_WEIGHTS["cpu" if device.type == "cpu" else "other"]
    if count_architecture(smallest, place)[1].weights > most:
        raise NotRun("even a few layers of --model are too large for this device; leave it out")
    return smallest


def _check_engine(device: torch.device) -> str:
    """Megatron's kernel."""
    from transformer_engine.pytorch import DotProductAttention

    attend = DotProductAttention(
        _HEADS, _HEAD_WIDTH, qkv_format="thd", attn_mask_type="padding_causal"
    )
    shape = 3, sum(_LENGTHS), _HEADS, _HEAD_WIDTH
    inputs = torch.randn(shape, dtype=_dtype_on(device), device=device, requires_grad=True)
    places = torch.arange(sum(_LENGTHS)).split(_LENGTHS)

    def outputs(pieces: Sequence[int]) -> torch.Tensor:
        batch = pack_of([places[n] for n in pieces], device)
        return attend(
            *(part[batch.tokens] for part in inputs),
            cu_seqlens_q=batch.cu_seqlens,
            cu_seqlens_kv=batch.cu_seqlens,
            max_seqlen_q=batch.max_seqlen,
            max_seqlen_kv=batch.max_seqlen,
        )

    return _compare(outputs, [inputs])


def _compare(outputs: Callable[[Sequence[int]], torch.Tensor], inputs: list[torch.Tensor]) -> str:
    """`outputs` runs the samples of these numbers as one pack."""
    numbers = range(len(_LENGTHS))
    packed = outputs(numbers)
    direction = torch.randn_like(packed)
    gradients = partial(torch.autograd.grad, inputs=inputs, materialize_grads=True)
    found = gradients((packed * direction).sum())
    wanted = gradients((torch.cat([outputs([number]) for number in numbers]) * direction).sum())
    differences = [ours - theirs for ours, theirs in zip(found, wanted, strict=True)]
    error = _norm(differences) / _norm(wanted)
    limit = _ERROR[inputs[0].dtype]
    text = f"{inputs[0].dtype}: gradients are {error:.1e} from those of samples alone"
    if not error <= limit:  # NaN too
        raise ConfigError(f"{text}, and the limit is {limit:g}.")
    return text


def _norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([tensor.float().norm() for tensor in tensors]).norm()


def _dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32
