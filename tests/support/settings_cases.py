"""Settings that use every field, and what must hold for any bytes given as a settings file."""

from packprep import ConfigError, PlanConfig
from packprep.costs.model_cost import ModelCost
from packprep.settings.layers import make_config
from packprep.settings.settings_file import parse_settings, to_toml

CONFIGS = [
    PlanConfig(seq_len=64, **settings)
    for settings in [
        {"dp": 2, "cp": 2, "tp": 2, "sequence_parallel": True, "pad_multiple": 4, "sync": "step"},
        {"pp": 2, "vpp": 2, "micro_batches": 6, "micro_batch_group": 3, "max_drift": float("inf")},
        {"dp": 4, "dynamic_cp": True, "min_cp": 2, "max_sample_len": 99, "overlong": "split"},
        {"global_batch_size": 9, "scheduler": "dp_balanced", "max_samples_per_pack": 3},
        {"no_shuffle": True, "window": 2, "epochs": 2, "seed": 2**64 - 1, "lengths": True},
        {"crossover": 1e22, "launch_cost": 0, "cp": 2, "cp_exchange": 1e-7, "total_steps": 5},
        {"weights": (3, 0.1), "blend_by": "samples", "total_tokens": 10**13},
        {"column": "ids", "append_eos": 0, "keep_columns": ("a", "b"), "index_only": True},
        {"tokenizer": "C:\\new", "trust_remote_code": True, "targets": "all", "on_error": "skip"},
        {"tokenizer": "t", "chat_template": "{{ m['é😀'] + \"\\n\" }}\r\n\t\x1b\x7f'''"},
        {"model": ModelCost(name="m", crossover=99.5, windows=((8, 0.25), (16, 1 / 3)))},
        {"model": ModelCost(name="m", crossover=7.0, launch_cost=0.0), "cp": 2, "cp_exchange": 0.5},
        {"model": {"model_type": "mixtral"}, "gpu": "a100", "dp": 2, "ep": 2, "sharding": "zero2"},
        {"model": {"model_type": "gemma2"}, "recompute": True, "lora_rank": 8, "output_share": 0.1},
        {
            "model": {"model_type": "llama"},
            "kernels": "fused",
            "attention": "flash2",
            "crossover": 9,
        },
        {"ignore_keys": ("label", "weight"), "quoting": "none"},
        {"after": "old", "after_step": 0, "holdout": 0.5, "ramp_up": "1:2", "loss_mean": "sample"},
        {"holdout": 20, "eos_id": 0, "id_type": "uint32"},
        {"tokenizer": "t", "reference_tokenizer": True},
        {"processor": "p", "image_root": "a b", "min_pixels": 9, "max_pixels": 99},
        {"processor": "p", "max_images_per_pack": 4, "encoder_scale": 0.33},
        {"tokenizer": "t", "turns": "each", "bundle_by": "task", "share_prefixes": True},
    ]
]
SEEDS = [to_toml(config).encode() for config in CONFIGS] + [
    b'max-seqlen-per-dp-cp-rank = 8 # note\ntotal_tokens = "1.5B"\n[model]\ncrossover = 9\n'
]


def read_or_refuse(data):
    """The config, which survives being printed and read again, or None after a clear refusal."""
    try:
        settings = parse_settings(data, "file")
        if isinstance(settings.get("model"), str):  # it would be sought on the disk and the hub
            del settings["model"]
        config = make_config(settings)
    except ConfigError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
        return None
    assert make_config(parse_settings(to_toml(config).encode(), "file")) == config
    return config
