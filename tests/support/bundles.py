"""Random bundles, and a plain way to get each branch back from a batch."""

import random
from collections import defaultdict

import torch

from packprep import PackedReader

SHAPES = "equal", "prefix", "apart", "one", "grown", "grown", "grown"


def random_bundle(rng, longest=24, most=5, vocabulary=3):
    """Its branches, each as its tokens and its mask. Few distinct tokens make for long prefixes."""

    def draw(count):
        return [rng.randrange(1, 1 + vocabulary) for _ in range(count)]

    shape = rng.choice(SHAPES)
    branches = [draw(rng.randint(1, longest))]
    for number in range(0 if shape == "one" else rng.randint(1, most - 1)):
        start = rng.choice(branches)
        start = start[: rng.randint(1, len(start))]
        grown = start + draw(rng.randint(0, longest - len(start)))
        apart = [10 + number, *grown[1:]]
        branches.append({"equal": branches[0], "prefix": start, "apart": apart}.get(shape, grown))
    return [(tokens, _random_mask(rng, len(tokens))) for tokens in branches]


def _random_mask(rng, length):
    prompt = rng.randrange(length)
    share = rng.choice([1, 1, 0.6])
    return [int(at >= prompt and rng.random() < share) for at in range(length)]


def random_rollouts(seed, count=20, **sizes):
    """Rows for --bundle-by group, with a bundle's rows apart, and each bundle's rows by its id."""
    rng = random.Random(seed)
    rows = [
        {"group": group, "input_ids": tokens, "loss_mask": mask, "reward": rng.randint(-8, 8) / 4}
        for group in range(count)
        for tokens, mask in random_bundle(rng, **sizes)
    ]
    rng.shuffle(rows)
    firsts, bundles = {}, defaultdict(list)
    for number, row in enumerate(rows):
        bundles[firsts.setdefault(row["group"], number)].append(row)
    return rows, dict(bundles)


def random_pairs(count, seed=0, longest=14):
    """As TRL's trainers take them once they are tokenized. Some answers begin alike."""
    rng = random.Random(seed)

    def draw(most):
        return [rng.randrange(1, 1000) for _ in range(rng.randint(1, most))]

    rows = []
    for _ in range(count):
        start = draw(3) if rng.random() < 0.5 else []
        chosen, rejected = (start + draw(longest) for _ in range(2))
        rows.append({"prompt_ids": draw(longest), "chosen_ids": chosen, "rejected_ids": rejected})
    return rows


def as_trained(row, most=None):
    """A row's tokens and labels, with at most so many slots."""
    tokens = row["input_ids"]
    labels = [token if on else -100 for token, on in zip(tokens, row["loss_mask"], strict=True)]
    return tokens[:most], [*labels[1:], -100][:most]


def branches_of(batch):
    """By (sample, index): the tokens, labels and positions that a model would train it with."""
    if batch.is_filler:
        assert batch.branch_sums(batch.loss_mask).shape == batch.branch_samples.shape == (0,)
        return {}
    slots = torch.arange(len(batch.tokens))
    is_real = ~batch.padding_mask
    # The gradient of a branch's sum says which slots are its targets.
    is_target = torch.autograd.functional.jacobian(batch.branch_sums, torch.zeros(len(slots)))
    names = zip(batch.branch_samples.tolist(), batch.branch_indices.tolist(), strict=True)
    found = {}
    for name, piece, own in zip(names, batch.branch_pieces, is_target, strict=True):
        seen = batch.piece_ids == piece
        if batch.tree:
            seen = batch.tree.mask_mod()(0, 0, slots[seen & is_real][-1], slots)
        seen &= is_real
        assert not own[~seen].any()
        labels = batch.labels.masked_fill(own == 0, -100)
        found[name] = [col[seen].tolist() for col in (batch.tokens, labels, batch.position_ids)]
    return found


def steps_on_all_ranks(plan, ranks, **options):
    """For each step, every rank's."""
    readers = [PackedReader(plan, dp_rank=rank, **options) for rank in range(ranks)]
    return list(zip(*readers, strict=True))


def replayed(plan, ranks, **options):
    """For each step, its branches as `branches_of` gives them."""
    return [
        {k: v for step in steps for batch in step for k, v in branches_of(batch).items()}
        for steps in steps_on_all_ranks(plan, ranks, **options)
    ]


def smallest_tree(rows):
    """Its slots: one for each prefix that a next token follows, and one for each branch's end."""
    ids = [row["input_ids"] for row in rows]
    return len({tuple(one[:stop]) for one in ids for stop in range(2, len(one) + 1)}) + len(ids)
