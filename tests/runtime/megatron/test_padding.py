"""A finished pack gets Megatron's padding, and none of it counts as real."""

import pytest
from support.megatron_setup import online_config, sample

from packprep import ConfigError
from packprep.runtime import get_batch_on_this_rank_for_sequence_packing as get_batch
from packprep.runtime import wrap_data_iterator
from packprep.runtime.replay.batch import Filler


def pack():
    samples = iter([sample(1, 5, 5), sample(2, 6, 6)])
    return next(wrap_data_iterator(samples, online_config("dp_balanced"), 2)[0])


@pytest.mark.parametrize(
    "settings, slots",
    [
        ({}, 11),
        ({"pad_packed_seq_alignment": 8}, 16),
        ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, 32),
        ({"pad_packed_seq_alignment": "max"}, 64),
    ],
)
def test_padding_is_a_sequence_of_its_own_with_no_target(settings, slots):
    config = online_config("dp_balanced", **settings)
    _, _, loss_mask, _, _, params, padding = get_batch(iter([pack()]), config=config)
    assert padding[0].tolist() == [False] * 11 + [True] * (slots - 11)
    assert loss_mask.sum() == 11
    assert params.cu_seqlens_q_padded.tolist() == sorted({0, 5, 11, slots})


def test_padding_beyond_the_limit_is_refused():
    config = online_config("dp_balanced", per_rank=12, pad_packed_seq_alignment=8)
    with pytest.raises(ConfigError, match="to 16 tokens"):
        get_batch(iter([pack()]), config=config)


def test_a_filler_is_all_padding():
    assert get_batch(iter([Filler(pack())]))[-1].all()
