from .checks.leaks import samples_stay_apart as samples_stay_apart
from .hf.attention import use_packed_attention as use_packed_attention
from .hf.trainer import with_plan as with_plan
from .megatron.batch import (
    get_batch_on_this_rank_for_sequence_packing as get_batch_on_this_rank_for_sequence_packing,
)
from .megatron.bridge import wrap_bridge_pretrain as wrap_bridge_pretrain
from .megatron.online import wrap_data_iterator as wrap_data_iterator
from .megatron.params import packed_seq_params as packed_seq_params
from .megatron.pretrain import wrap_pretrain as wrap_pretrain
