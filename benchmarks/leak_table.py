"""Run the leak check on every causal language model of transformers, and write `docs/models.md`.

Each model is its default config, shrunk. It counts as built if it then runs a plain batch.
"""

import argparse
import logging
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packprep.runtime import samples_stay_apart
from packprep.runtime.checks.leaks import logits_for, pack_of
from packprep.runtime.hf.readiness import adapt, counts_from_zero

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MOST_WEIGHTS = 60e6
LAYERS = 4
LENGTHS = 30, 1, 21, 9
TOLERANCE = 1e-3  # of the logits' spread

# By size: the fields that get it, wherever a config has them.
SIZES = {
    1: "num_expert_group n_group topk_group n_shared_experts n_groups mamba_n_groups "
    "num_kv_shared_layers",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads num_global_key_value_heads zero_expert_num",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "qk_head_dim mamba_d_head mamba_head_dim global_head_dim hidden_size_per_layer_input",
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim lru_width "
    "attention_hidden_size intermediate_size moe_intermediate_size ffn_dim decoder_ffn_dim "
    "encoder_ffn_dim shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size "
    "intermediate_size_mlp expert_ffn_hidden_size",
    128: "mamba_d_ssm",
    512: "vocab_size vocab_size_per_layer_input",
}
LAYER_FIELDS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"
NEEDED = "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"
# By model types: what their defaults leave out, or what shrinking makes inconsistent.
OWN: dict[str, dict[str, Any]] = {
    "lfm2 lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 16},
    "llama4 llama4_text": {"floor_scale": 8, "attn_scale": 10.0},  # so that a short pack shows it
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 16},
    "mamba2": {"num_heads": 8},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "bailing_hybrid": {"num_group": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": [64] * LAYERS},
    "kolibri1_1": {"index_layers": [3]},
    "zamba2": {"attention_head_dim": 32, "attention_hidden_size": 128, "kv_channels": 16},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "qwen4_exp qwen4_exp_text": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": 16},
}

VERDICTS = {
    "stock": "Pass as they are",
    "adapted": "Pass once adapted",
    "leaks": "Fail",
    "differs": "Pass wrongly",
    "raises": "Raise an error on a pack",
    "unbuilt": "Not checked",
}
INTRODUCTION = """\
# Which models can be packed

The [leak check](hugging-face.md#the-leak-check) on each causal language model of transformers
{version}, by `model_type`, with its default config shrunk and random weights, in float32 on a CPU.
To pass, a model must also give four packed samples the logits that they get alone. `with_plan`
adapts a model, as does `use_packed_attention` if it has attention. Most that fail can train with
`--scheduler unpacked`. Those that were not checked did not run once shrunk.
`benchmarks/leak_table.py` writes this page.

| result | count | models |
|---|--:|---|
"""


def shrunk(fields: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """With all its layers, if `layers` is None."""
    before = next((fields[name] for name in LAYER_FIELDS if fields.get(name)), None)
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(LAYER_FIELDS, layers) if layers else {}
    if fields.get("qk_rope_head_dim") == fields.get("head_dim", 0):
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    smaller = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config") and name != "per_layer_config":
            value = shrunk(value, layers)
        elif name == "per_layer_config" and value and layers:
            value = {n: shrunk(own, None) for n, own in value.items() if int(n) < layers}
        elif name in sizes and (type(value) is int or (value is None and name in NEEDED)):
            value = min(value or sizes[name], sizes[name]) if value != 0 else 0
        elif name.endswith("token_id") and type(value) is int and value > 2:
            value = 2 if name[:3] in ("pad", "bos", "eos") else 500
        elif layers and isinstance(value, list) and len(value) == before:
            value = _of_each_kind(value, layers)
        smaller[name] = value
    return smaller | {"is_decoder": True} if "is_decoder" in fields else smaller


def _of_each_kind(by_layer: list[Any], layers: int) -> list[Any]:
    """The first layers, but with every kind that the model has."""
    kept = by_layer[:layers]
    missing = [kind for n, kind in enumerate(by_layer) if kind not in by_layer[: max(n, layers)]]
    return (kept[: max(layers - len(missing), 0)] + missing)[:layers]


def build(kind: str) -> Any:
    for layers in LAYERS, None:
        with suppress(Exception):  # each family checks its config in its own way
            return _build(kind, layers)
    return None


def _build(kind: str, layers: int | None) -> Any:
    default = transformers.AutoConfig.for_model(kind)
    fields = shrunk(default.to_dict(), layers)
    own = next((own for kinds, own in OWN.items() if kind in kinds.split()), {})
    fields.get("text_config", fields).update(own)
    config = type(default).from_dict(fields)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise MemoryError(f"{weights:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():  # at the usual size, a leak in a convolution is tiny
        if weight.dim() > 1:
            weight.detach().normal_(0, 0.2)
    if not model(input_ids=torch.arange(3, 40)[None], use_cache=False).logits.std() > 0:
        raise ValueError("its logits do not vary")
    return model


def verdict_on(kind: str) -> str:
    model = build(kind)
    if model is None:
        return "unbuilt"
    samples = torch.randint(3, 99, (sum(LENGTHS),)).split(LENGTHS)
    stock = "raises"
    with suppress(Exception):
        alone = torch.cat(
            [model(input_ids=one[None], use_cache=False).logits[0] for one in samples]
        )
        stock = _judge(model, samples, alone)
    try:
        adapt(model)
        adapted = _judge(model, samples, alone)
    except Exception:
        return "raises"
    if adapted != "passes":
        return adapted
    return "stock" if stock == "passes" else "adapted"


def _judge(model: Any, samples: Any, alone: torch.Tensor) -> str:
    if not samples_stay_apart(model) or not counts_from_zero(model, model.device):
        return "leaks"
    packed = logits_for(model, pack_of(samples, "cpu").as_hf())[0]
    return "passes" if (packed - alone).abs().max() < TOLERANCE * alone.std() else "differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, to print only those")
    kinds = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    found: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    for kind in kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with torch.no_grad():
            verdict = verdict_on(kind)
        found[verdict].append(kind)
        print(kind, verdict, flush=True)
    rows = [
        f"| {VERDICTS[verdict]} | {len(names)} | {', '.join(names)} |\n"
        for verdict, names in found.items()
        if names
    ]
    if not kinds:
        PAGE.write_text(INTRODUCTION.format(version=transformers.__version__) + "".join(rows))


if __name__ == "__main__":
    main()
