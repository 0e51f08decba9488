"""A user's script for Megatron-Bridge's `pretrain`."""

from dataclasses import dataclass

import bridge_on_cpu  # noqa: F401
import torch
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.data.packing import PackedSequenceSpecs
from megatron.bridge.data.packing.global_batch import build_unpacked_sequence_sample
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config as settings
from megatron.bridge.training import initialize
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.core.tokenizers.text.libraries import NullTokenizer
from megatron.core.utils import unwrap_model
from support import megatron_on_cpu
from support.corpora import masked_rows
from support.jobs import as_under_torchrun

from packprep.runtime import wrap_bridge_pretrain

SEQ_LEN = 64
STEPS = 4
BATCH = 8
EOS = 1000
ROWS = masked_rows(STEPS * BATCH, 40)


class Samples(torch.utils.data.Dataset):
    """Bridge's unpacked samples, or else padded ones."""

    def __init__(self, pads):
        self.pads = pads
        self.collate_fn = torch.utils.data.default_collate if pads else list

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        ids = ROWS[index]["input_ids"]
        sample = build_unpacked_sequence_sample(
            ids,
            [*ids[1:], 0],
            [*ROWS[index]["loss_mask"][1:], 0],
            pad_to_multiple_of=SEQ_LEN if self.pads else 1,
            pad_token_id=0,
        )
        return {name: part for name, part in sample.items() if not self.pads or "len" not in name}


@dataclass(kw_only=True)
class Provider(settings.DatasetProvider):
    seq_length: int = SEQ_LEN
    enable_global_batch_packing: bool
    global_batch_packing_pad_to_multiple_of: int = 1

    @property
    def yields_unpacked_samples(self):
        return self.enable_global_batch_packing

    def build_datasets(self, context):
        return Samples(pads=not self.enable_global_batch_packing), None, None


class Record(Callback):
    def __init__(self, name):
        self.path = f"{name}-{torch.distributed.get_rank()}.pt"

    def on_train_start(self, context):
        self.first = self._weights(context)

    def on_eval_end(self, context):
        torch.save(context.total_loss_dict, f"eval-{self.path}")

    def on_train_end(self, context):
        samples = context.state.train_state.consumed_train_samples
        found = {"first": self.first, "weights": self._weights(context), "samples": samples}
        torch.save(found, self.path)

    def _weights(self, context):
        [chunk] = unwrap_model(context.model)
        return {name: weight.detach().clone() for name, weight in chunk.named_parameters()}


def config_of(packs, pp=1, tp=1, **checkpoint):
    model = GPTModelProvider(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        seq_length=SEQ_LEN,
        vocab_size=1024,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=False,
        init_method_std=0.2,
        hidden_dropout=0,
        attention_dropout=0,
        transformer_impl="local",
        transformer_layer_spec=local_layer_spec,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=False,
        cross_entropy_loss_fusion=False,
        calculate_per_token_loss=True,
        pipeline_model_parallel_size=pp,
        tensor_model_parallel_size=tp,
        pipeline_dtype=torch.float32,
        max_seqlen_per_dp_cp_rank=SEQ_LEN if packs else None,
    )
    loading = {"dataloader_type": "single", "num_workers": 0, "persistent_workers": False}
    return settings.ConfigContainer(
        model=model,
        train=settings.TrainingConfig(
            train_iters=STEPS, global_batch_size=BATCH, micro_batch_size=1
        ),
        validation=settings.ValidationConfig(eval_iters=0, eval_interval=100),
        optimizer=settings.OptimizerConfig(
            lr=0.01, min_lr=0.01, adam_eps=0.01, clip_grad=0, use_distributed_optimizer=False
        ),
        scheduler=settings.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0, end_weight_decay=0
        ),
        ddp=settings.DistributedDataParallelConfig(average_in_collective=False),
        dataset=Provider(enable_global_batch_packing=packs, **loading),
        tokenizer=settings.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=EOS + 1),
        logger=settings.LoggerConfig(log_interval=100),
        checkpoint=settings.CheckpointConfig(**checkpoint),
        dist=settings.DistributedInitConfig(distributed_backend="gloo"),
    )


def main(rank, name, way, options, eval_plan=None):
    """`way` is "padded", "online", a plan, or the lines that an export printed."""
    as_under_torchrun(rank)
    megatron_on_cpu.start()
    initialize.compile_helpers = lambda: None  # the wheel has them compiled
    is_export = "\n" in way
    cfg = config_of(way != "padded" and not is_export, **options)
    run = pretrain
    if is_export:
        NullTokenizer.eos_id = EOS
        loading = {"num_workers": 0, "persistent_workers": False}
        splits = {"do_validation": False, "do_test": False}
        cfg.dataset = GPTSFTDatasetConfig(
            seq_length=SEQ_LEN, dataset_root="data", **loading, **splits
        )
        exec(way, {"cfg": cfg, "PackedSequenceSpecs": PackedSequenceSpecs})
    elif way != "padded":
        run = wrap_bridge_pretrain(pretrain, None if way == "online" else way, eval_plan=eval_plan)
        cfg.validation.eval_iters = int(bool(eval_plan))
    run(cfg, forward_step, callbacks=[Record(name)])
