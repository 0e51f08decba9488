"""Plain, slow statements of the rules, which share no code with packprep."""

import random
from collections import Counter, defaultdict
from itertools import pairwise


def sample_of(row, append_eos=None):
    """A row's tokens, and each one's label."""
    tokens, is_target = [], []
    for i, token in enumerate(row["input_ids"]):
        if "attention_mask" in row and not row["attention_mask"][i]:
            continue
        masks = [row[name][i] for name in row if name.endswith(("_mask", "_masks"))]
        tokens.append(token)
        is_target.append(all(masks) and ("labels" not in row or row["labels"][i] != -100))
    if append_eos is not None and tokens and tokens[-1] != append_eos:
        tokens.append(append_eos)
        is_target.append(is_target[-1])
    labels = [token if target else -100 for token, target in zip(tokens, is_target, strict=True)]
    return tokens, [*labels[1:], -100][: len(tokens)]


def alignment(config):
    return (2 * config.cp if config.cp > 1 else 1) * (config.tp if config.sequence_parallel else 1)


def is_aligned_pack(size, config):
    return size % alignment(config) == 0 and size // config.cp % config.pad_multiple == 0


def pieces_of(lengths, config):
    """Every (sample, offset, length) that a plan must hold."""
    fits = next(n for n in range(config.seq_len, 0, -1) if is_aligned_pack(n, config))
    limit = config.max_sample_len or fits
    pieces = []
    for sample, length in enumerate(map(int, lengths)):
        parts = [(sample, at, min(limit, length - at)) for at in range(0, length, limit)]
        if length > limit:
            parts = {"split": parts, "truncate": parts[:1], "drop": []}[config.overlong]
        pieces += parts
    return pieces


def padded_lengths(lengths, config):
    padded = [length + -length % alignment(config) for length in lengths]
    while not is_aligned_pack(sum(padded), config):
        padded[-1] += alignment(config)
    return padded


def cp_share(pieces, cp, cp_rank, layout):
    """A rank's slots, from each padded piece's slots."""
    whole = [slot for piece in pieces for slot in piece]
    if layout == "whole" or cp == 1:
        return whole
    if layout == "contiguous":
        return whole[len(whole) // cp * cp_rank : len(whole) // cp * (cp_rank + 1)]
    share = []
    for piece in pieces:
        size = len(piece) // (2 * cp)
        for chunk in cp_rank, 2 * cp - 1 - cp_rank:
            share += piece[chunk * size : (chunk + 1) * size]
    return share


def packs_of(schedule):
    """Each pack as a list of (sample, offset, length, padded length)."""
    columns = (
        schedule.sample_ids,
        schedule.sample_offsets,
        schedule.lengths,
        schedule.padded_lengths,
    )
    pieces = list(zip(*(column.tolist() for column in columns), strict=True))
    return [pieces[start:stop] for start, stop in pairwise(schedule.bounds.tolist())]


def check_schedule(schedule, lengths, config):
    packs, wanted = packs_of(schedule), pieces_of(lengths, config)
    assert sorted(piece[:3] for pack in packs for piece in pack) == wanted
    places = [
        (step, micro_batch, dp_rank * config.cp)
        for step in range(schedule.steps)
        for micro_batch in range(config.micro_batches)
        for dp_rank in range(config.dp)
    ]
    assert list(zip(schedule.step, schedule.micro_batch, schedule.rank, strict=True)) == places
    assert set(schedule.cp_size) == {config.cp}
    for pack in packs:
        padded = [piece[3] for piece in pack]
        assert padded == padded_lengths([piece[2] for piece in pack], config)
        assert sum(padded) <= config.seq_len
        assert len(pack) <= (config.max_samples_per_pack or len(pack))
    assert packs.count([]) == max(len(packs) - len(wanted), 0)
    assert len({place[0] for place, pack in zip(places, packs, strict=True) if pack}) == len(
        set(schedule.step)
    )


def score(schedule, config):
    """Fill, balance and efficiency."""
    packs, times = packs_of(schedule), []
    for pack in packs:
        tokens = sum(piece[3] for piece in pack)
        attention = sum(piece[3] ** 2 for piece in pack) / config.crossover
        times.append(256 + (tokens + max(attention, 0.03 * tokens * (config.cp - 1))) / config.cp)
    time = sum(max(times[i : i + config.dp]) for i in range(0, len(times), config.dp))
    real = [piece[2] for pack in packs for piece in pack]
    useful = sum(n * (1 + n / config.crossover) for n in real) / (config.dp * config.cp)
    return {
        "fill": sum(real) / (len(packs) * config.seq_len),
        "balance": sum(times) / config.dp / time,
        "efficiency": useful / time,
    }


def drift(schedule, shuffles=8):
    by_step = defaultdict(list)
    for step, pack in zip(schedule.step.tolist(), packs_of(schedule), strict=True):
        by_step[step] += [piece[2] for piece in pack]
    steps = list(by_step.values())
    lengths = [length for step in steps for length in step]
    total, below, bucket, share = sum(lengths), 0, {}, [0.0] * 64
    for length, count in sorted(Counter(lengths).items()):
        bucket[length] = int(64 * (below + length * count / 2) / total)
        share[bucket[length]] += length * count / total
        below += length * count

    def error(step):
        held, tokens, moved, distance = [0] * 64, sum(step), 0.0, 0.0
        for length in step:
            held[bucket[length]] += length
        for b in range(64):
            moved += held[b] - tokens * share[b]
            distance += abs(moved)
        return distance

    plain = 0.0
    for seed in range(shuffles):
        order, budget, used = random.Random(seed).sample(lengths, len(lengths)), 0, 0
        for step in steps:
            budget, drawn = budget + sum(step), []
            while order and used + order[-1] <= budget:
                drawn.append(order.pop())
                used += drawn[-1]
            plain += error(drawn) / shuffles
    return sum(map(error, steps)) / plain
