import errno
import io

import numpy as np
import pytest

from packprep.storage.write_behind import LARGE, writing_behind


def test_large_and_small_blocks_keep_their_order():
    rng = np.random.default_rng(0)
    blocks = [rng.bytes(size) for size in rng.choice([0, 9, LARGE - 1, LARGE, 3 * LARGE], 40)]
    file = io.BytesIO()
    with writing_behind(file) as write:
        for block in blocks:
            write(memoryview(block))
    assert file.getvalue() == b"".join(blocks)


@pytest.mark.parametrize("blocks_after", [0, 1])
def test_a_full_disk_is_reported_also_for_the_last_block(blocks_after):
    class Full(io.BytesIO):
        def write(self, block):
            if len(block) >= LARGE:
                raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"), writing_behind(Full()) as write:
        for size in [LARGE] + [1] * blocks_after:
            write(memoryview(bytes(size)))
