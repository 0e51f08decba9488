"""The kernels of `mixing.py`."""

import numpy as np

from packprep.planner.jit import kernel, random_below


@kernel
def swap_labels(
    classes: np.ndarray,
    steps: np.ndarray,
    sizes: np.ndarray,
    labels: np.ndarray,
    surplus: np.ndarray,
    rounds: int,
    seed: int,
) -> None:
    """Swap the sources of random pairs of pieces in a class, where that evens out their steps.

    Each class keeps its number of each label. O(pieces * rounds).
    """
    state = np.uint64(seed)
    for _ in range(rounds):
        for number in range(len(classes) - 1):
            first, stop = classes[number], classes[number + 1]
            size = sizes[first]
            for i in range(first, stop):
                state, j = random_below(state, stop - first)
                j += first
                a, b, g, h = steps[i], steps[j], labels[i], labels[j]
                if surplus[a, g] - surplus[a, h] - surplus[b, g] + surplus[b, h] > 2 * size:
                    labels[i], labels[j] = h, g
                    surplus[a, g] -= size
                    surplus[a, h] += size
                    surplus[b, g] += size
                    surplus[b, h] -= size


@kernel
def swap_units(
    kinds: np.ndarray,
    times: np.ndarray,
    ceilings: np.ndarray,
    steps: np.ndarray,
    surplus: np.ndarray,
    lean: np.ndarray,
    tries: int,
    seed: int,
) -> np.ndarray:
    """Swap random pairs of units where that evens out their steps, and return each one's place.

    Units come sorted by kind and time, and unit i starts at place i, which has a step and a
    ceiling. No unit leaves its kind or passes a ceiling. A step's drift is the sum of the absolute
    values of its units' `lean`: neither its total nor its worst grows.
    O(units * tries * (sources + buckets)).
    """
    count, state = len(kinds), np.uint64(seed)
    places = np.arange(count)
    held = np.zeros((steps.max() + 1, surplus.shape[1]))
    leaning = np.zeros((len(held), lean.shape[1]))
    drift = np.zeros(len(held))
    for i in range(count):
        for g in range(surplus.shape[1]):
            held[steps[i], g] += surplus[i, g]
        for k in range(lean.shape[1]):
            leaning[steps[i], k] += lean[i, k]
    for step in range(len(held)):
        for k in range(lean.shape[1]):
            drift[step] += abs(leaning[step, k])
    worst, spare, octaves = drift.max(), 0.0, 1
    squares = total = 0.0
    for step in range(len(held)):
        total += drift[step]
        for g in range(surplus.shape[1]):
            squares += held[step, g] * held[step, g]
    price, reserve = squares / (total + 1), 0.02 * total
    while 4 << (octaves - 1) < count:
        octaves += 1
    for attempt in range(tries * count):
        # Partners are sought at every distance in the order of time, and nearer ones more often.
        i = attempt % count
        if i == 0:
            price *= 1.3 if spare < reserve else 0.7
        state, octave = random_below(state, octaves)
        state, j = random_below(state, 8 << octave)
        j += i - (4 << octave)
        if j < 0 or j >= count or kinds[i] != kinds[j]:
            continue
        a, b = steps[places[i]], steps[places[j]]
        if a == b or times[j] > ceilings[places[i]] or times[i] > ceilings[places[j]]:
            continue
        gain = 0.0
        for g in range(surplus.shape[1]):
            moved = surplus[i, g] - surplus[j, g]
            gain += moved * (held[a, g] - held[b, g] - moved)
        drift_a = drift_b = 0.0
        for k in range(lean.shape[1]):
            moved = lean[i, k] - lean[j, k]
            drift_a += abs(leaning[a, k] - moved)
            drift_b += abs(leaning[b, k] + moved)
        growth = drift_a + drift_b - drift[a] - drift[b]
        if gain <= price * growth or growth > spare or max(drift_a, drift_b) > worst:
            continue
        for g in range(surplus.shape[1]):
            held[a, g] -= surplus[i, g] - surplus[j, g]
            held[b, g] += surplus[i, g] - surplus[j, g]
        for k in range(lean.shape[1]):
            leaning[a, k] -= lean[i, k] - lean[j, k]
            leaning[b, k] += lean[i, k] - lean[j, k]
        spare, drift[a], drift[b] = spare - growth, drift_a, drift_b
        places[i], places[j] = places[j], places[i]
    return places
