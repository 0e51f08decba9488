"""A user's script for Megatron-LM's `pretrain`. Without `wrap`, it pads and does not pack."""

import sys
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets import data_schedule
from megatron.core.enums import ModelType
from megatron.core.utils import get_attr_wrapped_model, unwrap_model
from megatron.training import get_run_config, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss
from megatron.training.training import num_floating_point_operations
from support import megatron_on_cpu
from support.jobs import as_under_torchrun

LONGEST = 40
FLAGS = f"""
--num-layers 4 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope
--seq-length {LONGEST} --max-position-embeddings {LONGEST} --untie-embeddings-and-output-weights
--tokenizer-type NullTokenizer --vocab-size 1000 --padded-vocab-size 1024 --init-method-std 0.2
--hidden-dropout 0 --attention-dropout 0 --transformer-impl local --use-cpu-initialization
--optimizer sgd --lr 0.1 --lr-decay-style linear --min-lr 0.01 --clip-grad 0
--micro-batch-size 1 --calculate-per-token-loss --num-workers 0 --distributed-backend gloo
--no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion
--no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-one-logger
--eval-interval 2 --eval-iters 1 --log-interval 1 --ckpt-format torch
"""


def sample_of(row, start=0):
    """A piece as Megatron's datasets give it."""
    tokens = torch.tensor(row["input_ids"][start : start + LONGEST])
    labels = torch.zeros_like(tokens)
    mask = torch.zeros(len(tokens))
    following = slice(start + 1, start + LONGEST + 1)
    count = len(row["input_ids"][following])
    labels[:count] = torch.tensor(row["input_ids"][following])
    mask[:count] = torch.tensor(row["loss_mask"][following])
    size = torch.tensor([len(tokens)], dtype=torch.int32)
    sample = {"tokens": tokens, "labels": labels, "loss_mask": mask}
    sample["position_ids"] = torch.arange(len(tokens))
    return sample | {"original_seq_len": size, "padded_seq_len": size}


def packed_step(get_batch, data_iterator, model):
    config = get_run_config().model.transformer
    tokens, labels, mask, _, positions, params, padding = get_batch(
        data_iterator,
        vpp_size=config.virtual_pipeline_model_parallel_size,
        vp_stage=get_attr_wrapped_model(model, "vp_stage"),
        pg_collection=get_attr_wrapped_model(model, "pg_collection"),
        config=config,
    )
    extras = {"packed_seq_params": params, "padding_mask": padding}
    return model(tokens, positions, None, labels=labels, **extras), partial(
        language_model_loss, mask
    )


def padded_step(data_iterator, model):
    sample = next(data_iterator)
    names = "tokens", "position_ids", "labels", "loss_mask"
    tokens, positions, labels, mask = (
        torch.nn.functional.pad(sample[name], (0, LONGEST - sample[name].shape[1]))
        for name in names
    )
    return model(tokens, positions, None, labels=labels), partial(language_model_loss, mask)


class Record(Callback):
    """Leaves each rank's weights and figures in a file."""

    def __init__(self, name):
        self.path = f"{name}-{dist.get_rank()}.pt"
        self.found = {"losses": [], "evaluations": []}

    def on_train_start(self, context):
        self.found["first_weights"] = self._weights(context)

    def on_train_step_end(self, context):
        self.found["losses"] += [float(loss) for loss in context.loss_dict.values()]

    def on_eval_end(self, context):
        self.found["evaluations"] += [float(loss) for loss in context.total_loss_dict.values()]

    def on_train_end(self, context):
        self.found["weights"] = self._weights(context)
        self.found["samples"] = context.train_state.consumed_train_samples
        self.found["flops"] = context.train_state.num_floating_point_operations_so_far
        count = partial(
            num_floating_point_operations, get_run_config().model, 1, sequence_length=LONGEST
        )
        self.found["flops per token and pair"] = [
            count(total_real_tokens_in_batch=tokens, seqlen_squared_sum_in_batch=pairs)
            for tokens, pairs in ((1, 0), (0, 1))
        ]

    def _weights(self, context):
        chunks = unwrap_model(context.model)
        return [{n: p.detach().clone() for n, p in chunk.named_parameters()} for chunk in chunks]


def main(rank, name, flags, train, valid, wrap=None, get_batch=None):
    as_under_torchrun(rank)
    megatron_on_cpu.start()
    sys.argv = ["gpt.py", *FLAGS.split(), *flags.split()]
    args = parse_and_validate_args()

    def datasets(_, vp_stage=None):
        reads = wrap is None or parallel_state.get_tensor_model_parallel_rank() == 0
        splits = (train, valid, None) if reads else (None, None, None)
        return [rows and tuple(map(sample_of, rows)) for rows in splits]

    datasets.is_distributed = True
    get_batch = get_batch or data_schedule.get_batch_on_this_rank_for_sequence_packing
    forward_step = partial(packed_step, get_batch) if wrap else padded_step
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    record = Record(name)
    run = wrap(pretrain) if wrap else pretrain
    run(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=[record])
    torch.save(record.found, record.path)
