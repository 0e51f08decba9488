"""First placements of a step: try numbers of waves and a few greedy rules, and keep the best.

Each wave gets a time *ceiling*. The pieces then go, longest first, to the *lane* that a rule ranks
highest among those with room in tokens and in time. A lane is what must keep under a ceiling: a
pack where ranks wait after each wave, and all of a rank's packs where they wait after the step.
"""

import numpy as np

from packprep.planner.fixed.tables import CAPACITY, COST, RANKS, RATE, TOKENS
from packprep.planner.jit import inlined, kernel
from packprep.planner.placement import RANK, SIZE, WAVE

# Rules. A pack with little attention for its ceiling would run out of room, or expose its exchange.
NEEDS_ATTENTION, HAS_TIME, IS_FULLEST = range(3)
# Columns of a recipe: the rule, how much heavier the first waves are (0 to 1), the multiple of the
# ceiling that a piece may take before it gets a larger group, and the least level.
RULE, TILT, LEEWAY, LEAST = range(4)

_LEVEL, _WAVE, _PIECES = range(3)  # columns of `packs`
_LOWER = 0.99  # ceilings start below the estimate, as they can only rise
_RISE = 0.003  # at first; every rise is larger, which bounds their number
_LASTING = 0.15  # the part of a draft's imbalance that polishing is expected to leave
_ROOMY = 0.88  # fill
_CLOSE = 1.01
_FEW = 128  # pieces: with fewer, drafts are cheap and their times erratic


@kernel
def draft_steps(
    loads: np.ndarray,
    bounds: np.ndarray,
    groups: np.ndarray,
    ranks: int,
    slots: int,
    launch: float,
    by_rank: bool,
    shape: np.ndarray,
    bubble: float,
    wave_ranges: np.ndarray,
    multiple: int,
    recipes: np.ndarray,
    drafts: np.ndarray,
) -> np.ndarray:
    """Put each step's most promising placements in `drafts`, and return their expected times.

    Step s gets from `wave_ranges[s, 0]` to `wave_ranges[s, 1]` waves. If `shape` is not empty, a
    rank's packs get those parts of its time. A draft that was not found has an infinite time.
    O(pieces * log(pieces)) for each recipe and number of waves.
    """
    scores = np.full((len(bounds) - 1, len(drafts)), np.inf)
    for step in range(len(scores)):
        first, own = bounds[step], loads[bounds[step] : bounds[step + 1]]
        home, work = np.empty(len(own), np.int64), np.zeros(len(groups))
        tokens = 0.0
        for piece in range(len(own)):
            tokens += own[piece, 0, TOKENS]
            for level in range(len(groups)):
                work[level] += own[piece, level, COST] / ranks
        waves, best, stale, tries = wave_ranges[step, 0], np.inf, 0, 0
        while waves <= wave_ranges[step, 1] and work[0] + launch * waves < best:
            before, found, by_level = best, False, np.zeros(len(groups))
            for recipe in recipes:
                rule, least = int(recipe[RULE]), int(recipe[LEAST])
                if work[least] + launch * waves >= best:
                    continue
                # With many pieces, one recipe tells what the others at its level would give.
                if len(own) >= _FEW and (
                    found if rule == IS_FULLEST else by_level[least] > _CLOSE * best
                ):
                    continue
                by_level[least] = by_level[least] or np.inf
                floors, levels = _ceilings(own, groups, ranks, waves, least, recipe[TILT], by_rank)
                packs = _lay_out(
                    own, groups, ranks, slots, waves, least, recipe[LEEWAY], floors, levels, home
                )
                lanes = len(packs) // waves if by_rank else len(packs)
                if not _fill(
                    own, groups, slots, packs, lanes, floors, levels, shape, bubble, rule, home
                ):
                    continue
                empty = _occupy(own, groups, packs, home)
                score = _score(own, groups, ranks, packs, lanes, home) + launch * waves
                if empty and len(groups) > 1 and slots >= len(own):
                    score *= 1.5  # larger groups leave no rank idle
                found, best, worst = True, min(best, score), 0
                by_level[least] = min(by_level[least], score)
                for k in range(len(drafts)):
                    if scores[step, k] == score:
                        worst = k
                        break
                    worst = k if scores[step, k] > scores[step, worst] else worst
                if score < scores[step, worst]:
                    scores[step, worst] = score
                    _emit(groups, packs, home, drafts[worst], first)
            stale = stale + 1 if best == before < np.inf else 0
            # With plenty of room already, one more wave only adds its launch.
            roomy = found and len(groups) == 1 and not by_rank and _FEW <= len(own) <= slots
            roomy = (
                roomy and tokens < _ROOMY * waves * groups[0, CAPACITY] * ranks / groups[0, RANKS]
            )
            if roomy or waves >= len(own) or stale > (len(own) < _FEW):
                break
            tries += 1
            waves += multiple * (1 + min(tries, 8) * waves // (64 * multiple))
    return scores


@inlined
def _time(groups: np.ndarray, level: int, tokens: float, cost: float) -> float:
    return float(max(cost, groups[level, RATE] * tokens) / groups[level, RANKS])


@kernel
def _ceilings(
    loads: np.ndarray,
    groups: np.ndarray,
    ranks: int,
    waves: int,
    least: int,
    tilt: float,
    by_rank: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """For each wave, the time of its longest piece, and its share if work flowed like water.

    The first is binding and the second an estimate. With `by_rank`, the step counts as one wave.
    """
    top = len(groups) - 1
    rate, room = groups[least, RATE], groups[least, CAPACITY] * ranks / groups[least, RANKS]
    count = 1 if by_rank else waves
    floors, levels = np.zeros(count), np.zeros(count)
    tokens = cost = 0.0
    for i in range(len(loads)):
        tokens += loads[i, least, TOKENS]
        cost += loads[i, least, COST]
    piece = 0
    for wave in range(count):
        if piece == len(loads):
            break
        level = max(cost, rate * tokens) / (count - wave)
        held = heavy = 0.0
        for i in range(piece, len(loads)):
            if held >= tokens / (count - wave):
                break
            held += loads[i, least, TOKENS]
            heavy += loads[i, least, COST]
        heavy = max(heavy, rate * held) * tokens / (count - wave) / held
        levels[wave] = (level + tilt * max(heavy - level, 0.0)) / ranks
        floors[wave] = _time(groups, top, loads[piece, top, TOKENS], loads[piece, top, COST])
        if tilt == 0 and floors[wave] <= levels[wave]:
            for later in range(wave, count):
                levels[later] = levels[wave]
            break
        work, held, heavy = max(levels[wave], floors[wave]) * ranks, 0.0, 0.0
        while piece < len(loads) and held < room and max(heavy, rate * held) < work:
            held += loads[piece, least, TOKENS]
            heavy += loads[piece, least, COST]
            piece += 1
        tokens, cost = tokens - held, cost - heavy
    for wave in range(count):
        levels[wave] *= _LOWER
    return floors, levels


@kernel
def _lay_out(
    loads: np.ndarray,
    groups: np.ndarray,
    ranks: int,
    slots: int,
    waves: int,
    least: int,
    leeway: float,
    floors: np.ndarray,
    levels: np.ndarray,
    home: np.ndarray,
) -> np.ndarray:
    """Cut the waves into groups, and return the packs, wave by wave and largest first.

    A piece that is too long for the least group opens the smallest that holds it within the
    ceiling, while ranks are free, and `home` says which. It is -1 for the other pieces.
    """
    top = len(groups) - 1
    free = np.full(waves, ranks)
    counts = np.zeros((waves, len(groups)), np.int64)
    open_wave, opened = 0, 0
    # Where the ranks have an odd factor, all of them are far more than the next group. Pieces that
    # cannot hide that much exchange go there only if they must, and then share the wave.
    leap = top > 0 and groups[top, RANKS] > 2 * groups[top - 1, RANKS]
    shared, shared_tokens, shared_pieces = -1, 0.0, 0
    for i in range(len(loads)):
        home[i] = -1
    while least < top and opened < len(loads):
        tokens = loads[opened, top, TOKENS]
        wasteful = leap and groups[top, RATE] * tokens > 2 * loads[opened, top, COST]
        fits_below = loads[opened, top - 1, TOKENS] <= groups[top - 1, CAPACITY]
        room = shared >= 0 and shared_tokens + tokens <= groups[top, CAPACITY]
        if wasteful and not fits_below and room and shared_pieces < slots:
            home[opened], opened = shared, opened + 1
            shared_tokens, shared_pieces = shared_tokens + tokens, shared_pieces + 1
            continue
        if open_wave == waves:
            break
        level = least + 1
        for wave in range(open_wave, waves):
            ceiling = leeway * max(floors[wave], levels[wave] / _LOWER)
            for level in range(least, top if wasteful and fits_below else top + 1):
                own, cost = loads[opened, level, TOKENS], loads[opened, level, COST]
                if own <= groups[level, CAPACITY] and _time(groups, level, own, cost) <= ceiling:
                    break
            if groups[level, RANKS] <= free[wave]:
                if level > least:
                    free[wave] -= int(groups[level, RANKS])
                    home[opened] = (wave * len(groups) + level) * ranks + counts[wave, level]
                    counts[wave, level] += 1
                if leap and level == top:
                    shared, shared_tokens, shared_pieces = home[opened], tokens, 1
                    levels[wave] *= not wasteful
                break
        if level == least:
            break
        opened += 1
        while open_wave < waves and free[open_wave] == 0:
            open_wave += 1

    total = 0
    firsts = np.empty((waves, len(groups)), np.int64)
    for wave in range(waves):
        counts[wave, least] += free[wave] // int(groups[least, RANKS])
        for level in range(top, -1, -1):
            firsts[wave, level] = total
            total += counts[wave, level]
    packs = np.zeros((total, 3), np.int64)
    for wave in range(waves):
        for level in range(len(groups)):
            for pack in range(firsts[wave, level], firsts[wave, level] + counts[wave, level]):
                packs[pack, _LEVEL], packs[pack, _WAVE] = level, wave
    for i in range(opened):
        if home[i] >= 0:
            cell = home[i] // ranks
            home[i] = firsts[cell // len(groups), cell % len(groups)] + home[i] % ranks
    return packs


@kernel
def _fill(
    loads: np.ndarray,
    groups: np.ndarray,
    slots: int,
    packs: np.ndarray,
    lanes: int,
    floors: np.ndarray,
    levels: np.ndarray,
    shape: np.ndarray,
    bubble: float,
    rule: int,
    home: np.ndarray,
) -> bool:
    """Give every piece a home, raising ceilings as needed. False if one finds no room.

    Pack p is in lane p % lanes. `ranked` is a tournament tree of the lanes that may have room. A
    lane that has none waits in `resting` until the pieces are short enough.
    """
    held, lane_held = np.zeros((len(packs), 2)), np.zeros((lanes, 2))
    busy, ceiling = np.zeros(lanes), np.empty(lanes)
    leaves = 1
    while leaves < lanes:
        leaves *= 2
    keys, ranked = np.full(leaves, -np.inf), np.empty(2 * leaves, np.int64)
    resting, next_resting = np.empty(len(loads) + 1, np.int64), np.empty(lanes, np.int64)

    def delay(lane: int, piece: int) -> float:
        """What a pipeline loses to its longest piece, if that outlasts a usual pack."""
        if bubble == 0 or busy[lane] > 0:
            return 0.0
        alone = _time(groups, 0, loads[piece, 0, TOKENS], loads[piece, 0, COST])
        return float(bubble * max(alone - shape[len(shape) // 2] * levels[0], 0.0))

    def choose(lane: int, piece: int) -> tuple[int, float]:
        """The lane's best pack for the piece, or -1, and the lane's time with it."""
        level = packs[lane, _LEVEL]
        tokens, cost, rate = (
            loads[piece, level, TOKENS],
            loads[piece, level, COST],
            groups[level, RATE],
        )
        chosen, best = -1, -np.inf
        for pack in range(lane, len(packs), lanes):
            if (
                held[pack, TOKENS] + tokens <= groups[level, CAPACITY]
                and packs[pack, _PIECES] < slots
            ):
                # Attention that is to spare in the piece should meet a lack of it in the pack.
                spare = held[pack, COST] - rate * held[pack, TOKENS]
                merit = -spare if cost > rate * tokens else spare
                if len(shape):
                    merit = shape[pack // lanes] * ceiling[lane] * groups[level, RANKS]
                    merit -= held[pack, COST]
                elif rule == IS_FULLEST:
                    merit = held[pack, TOKENS]
                if merit > best:
                    chosen, best = pack, merit
        if chosen < 0:
            return -1, np.inf
        own_tokens, own_cost = held[chosen, TOKENS], held[chosen, COST]
        after = _time(groups, level, own_tokens + tokens, own_cost + cost)
        after += delay(lane, piece)
        return chosen, busy[lane] + after - _time(groups, level, own_tokens, own_cost)

    def add(piece: int, pack: int) -> None:
        lane, level = pack % lanes, packs[pack, _LEVEL]
        home[piece] = pack
        packs[pack, _PIECES] += 1
        busy[lane] += delay(lane, piece) - _time(
            groups, level, held[pack, TOKENS], held[pack, COST]
        )
        for column in range(2):
            held[pack, column] += loads[piece, level, column]
            lane_held[lane, column] += loads[piece, level, column]
        busy[lane] += _time(groups, level, held[pack, TOKENS], held[pack, COST])
        wave = packs[lane, _WAVE]
        floors[wave] = max(floors[wave], busy[lane] if packs[pack, _PIECES] == 1 else 0.0)

    def key(lane: int) -> float:
        level = packs[lane, _LEVEL]
        size = groups[level, RANKS]
        room = groups[level, CAPACITY] * (len(packs) // lanes)
        if rule == HAS_TIME:
            return float(ceiling[lane] - busy[lane])
        if rule == IS_FULLEST:
            return float(lane_held[lane, TOKENS] - room)
        room = min(room, ceiling[lane] * size / groups[level, RATE]) - lane_held[lane, TOKENS]
        return float(ceiling[lane] - (lane_held[lane, COST] + room) / size)

    def rank(lane: int, value: float) -> None:
        keys[lane] = value
        node = (leaves + lane) // 2
        while node:
            left, right = ranked[2 * node], ranked[2 * node + 1]
            ranked[node] = left if keys[left] >= keys[right] else right
            node //= 2

    for piece in range(len(loads)):
        if home[piece] >= 0:
            add(piece, home[piece])
            wave = packs[home[piece], _WAVE]
            floors[wave] = max(floors[wave], busy[home[piece]])
    piece, stale, rise = 0, True, _RISE
    while piece < len(loads):
        if stale:
            stale = False
            for lane in range(lanes):
                ceiling[lane] = max(floors[packs[lane, _WAVE]], levels[packs[lane, _WAVE]])
                keys[lane] = key(lane)
            for node in range(2 * leaves - 1, 0, -1):
                ranked[node] = node - leaves
                if node < leaves:
                    left, right = ranked[2 * node], ranked[2 * node + 1]
                    ranked[node] = left if keys[left] >= keys[right] else right
            for later in range(piece, len(loads) + 1):
                resting[later] = -1
        if resting[piece] >= 0:
            lane = resting[piece]
            resting[piece] = next_resting[lane]
            rank(lane, key(lane))
            continue
        if home[piece] >= 0:
            piece += 1
            continue
        lane = ranked[1]
        if keys[lane] == -np.inf:  # every lane rests: take the one whose ceiling must rise least
            excess = np.inf
            for other in range(lanes):
                time = choose(other, piece)[1]
                if time - ceiling[other] < excess:
                    lane, excess = other, time - ceiling[other]
            if excess == np.inf:
                return False
            for wave in range(len(levels)):
                levels[wave] *= 1 + rise
            rise = min(1.25 * rise, 0.5)
            pack, time = choose(lane, piece)
            levels[packs[lane, _WAVE]] = max(levels[packs[lane, _WAVE]], time)
            add(piece, pack)
            stale = True
            continue
        pack, time = choose(lane, piece)
        if time <= ceiling[lane]:
            add(piece, pack)
            rank(lane, key(lane))
            continue
        low, high = piece, len(loads)
        while high - low > 1:
            middle = (low + high) // 2
            if choose(lane, middle)[1] <= ceiling[lane]:
                high = middle
            else:
                low = middle
        next_resting[lane], resting[high] = resting[high], lane
        rank(lane, -np.inf)
    return True


@kernel
def _occupy(loads: np.ndarray, groups: np.ndarray, packs: np.ndarray, home: np.ndarray) -> bool:
    """Give each empty pack the shortest piece that another can spare. True if some stay empty."""
    piece, empty = len(loads) - 1, False
    for pack in range(len(packs)):
        if packs[pack, _PIECES] == 0:
            level = packs[pack, _LEVEL]
            while piece >= 0 and packs[home[piece], _PIECES] == 1:
                piece -= 1
            if piece < 0 or loads[piece, level, TOKENS] > groups[level, CAPACITY]:
                empty = True
            else:
                packs[home[piece], _PIECES] -= 1
                home[piece], packs[pack, _PIECES] = pack, 1
    return empty


@kernel
def _score(
    loads: np.ndarray,
    groups: np.ndarray,
    ranks: int,
    packs: np.ndarray,
    lanes: int,
    home: np.ndarray,
) -> float:
    """The time to expect after polishing, which evens out lanes but cannot shorten a piece."""
    count = packs[lanes - 1, _WAVE] + 1
    held, busy = np.zeros((len(packs), 2)), np.zeros(lanes)
    longest, mean, slowest = np.zeros(count), np.zeros(count), np.zeros(count)
    for piece in range(len(loads)):
        pack = home[piece]
        level, wave = packs[pack, _LEVEL], packs[pack % lanes, _WAVE]
        tokens, cost = loads[piece, level, TOKENS], loads[piece, level, COST]
        if held[pack, TOKENS] == 0:
            longest[wave] = max(longest[wave], _time(groups, level, tokens, cost))
        held[pack, TOKENS] += tokens
        held[pack, COST] += cost
    for pack in range(len(packs)):
        level, wave = packs[pack, _LEVEL], packs[pack % lanes, _WAVE]
        time = _time(groups, level, held[pack, TOKENS], held[pack, COST])
        busy[pack % lanes] += time
        slowest[wave] = max(slowest[wave], busy[pack % lanes])
        mean[wave] += time * groups[level, RANKS] / ranks
    score = 0.0
    for wave in range(count):
        score += (1 - _LASTING) * max(mean[wave], longest[wave]) + _LASTING * slowest[wave]
    return score


@kernel
def _emit(
    groups: np.ndarray, packs: np.ndarray, home: np.ndarray, placement: np.ndarray, first: int
) -> None:
    starts = np.zeros(len(packs), np.int64)
    for pack in range(1, len(packs)):
        if packs[pack, _WAVE] == packs[pack - 1, _WAVE]:
            starts[pack] = starts[pack - 1] + int(groups[packs[pack - 1, _LEVEL], RANKS])
    for piece in range(len(home)):
        pack = home[piece]
        placement[WAVE, first + piece] = packs[pack, _WAVE]
        placement[RANK, first + piece] = starts[pack]
        placement[SIZE, first + piece] = int(groups[packs[pack, _LEVEL], RANKS])
