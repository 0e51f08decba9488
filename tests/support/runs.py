"""Random runs to plan, and a digest by which to compare their schedules."""

import random

import xxhash

from packprep import PlanConfig
from packprep.costs.model_cost import ModelCost
from packprep.schedule import as_arrays


def digest(schedule):
    arrays = as_arrays(schedule).values()
    return xxhash.xxh3_64_hexdigest(b"".join(array.astype("<i8").tobytes() for array in arrays))


WINDOWED = ModelCost(name="test", crossover=200.0, windows=((16, 0.5), (100, 0.25)))


def random_run(seed):
    rng = random.Random(seed)
    dp, cp, pp = rng.choice([1, 2, 3, 8]), rng.choice([1, 1, 2, 3, 4]), rng.choice([1, 1, 2, 3])
    vpp, dynamic = rng.choice([1, 2]) if pp > 1 else 1, dp * cp > 1 and rng.random() < 0.5
    group = rng.choice([None, None, pp, pp + 1])
    settings = {"dp": dp, "cp": cp, "pp": pp, "vpp": vpp, "micro_batch_group": group}
    names = ["balanced"] * 4 + ["unpacked"] * (not dynamic)
    if rng.random() < 0.5:
        settings["global_batch_size"] = rng.choice([1, 5, 40, 200])
        names += ["dp_balanced"] * (not dynamic)
    else:
        settings["micro_batches"] = (group or pp) * rng.choice([1, 2])
    settings |= {"scheduler": rng.choice(names), "no_shuffle": rng.random() < 0.4}
    if (
        settings["no_shuffle"]
        and settings["scheduler"] == "balanced"
        and "micro_batches" in settings
    ):
        settings["window"] = rng.choice([None, 1, 3])
    config = PlanConfig(
        seq_len=rng.choice([49, 64, 500]) * cp,
        dynamic_cp=dynamic,
        min_cp=rng.choice([1, 1, 2 if dp * cp % 2 == 0 else dp * cp]) if dynamic else 1,
        sync=rng.choice([None, "step"]) if pp == 1 else None,
        tp=3,
        sequence_parallel=rng.random() < 0.2,
        pad_multiple=rng.choice([1, 1, 8]),
        max_samples_per_pack=rng.choice([None, None, None, 1, 3]),
        overlong=rng.choice(["split", "truncate", "drop"]),
        model=rng.choice([None, WINDOWED]),
        launch_cost=rng.choice([0, 5, 256]),
        cp_exchange=rng.choice([0, 0.03, 0.03, 2] if cp > 1 or dynamic else [0.03] * 4),
        epochs=rng.choice([1, 1, 2]),
        seed=seed,
        output_share=[0, 0.1, 0.6][seed % 3],
        **settings,
    )
    draw = rng.choice(
        [
            lambda: rng.randint(0, config.seq_len + 20),
            lambda: int(rng.lognormvariate(3, 1.5)),
            lambda: rng.choice([1, 2, config.seq_len // 2 + 1]),
            lambda: 40 if rng.random() < 0.99 else config.seq_len * config.dp // 2,
        ]
    )
    return [1, *(draw() for _ in range(rng.choice([0, 3, 40, 300])))], config
