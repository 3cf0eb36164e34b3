"""The recursion of a semi-Markov model, which sums over whole stays. It runs in either direction.

    enteringₜ = leavingₜ₋₁ A
    leavingₜ(k) = Σₛ enteringₛ(k) bₛ(k) ⋯ bₜ(k) pₖ(t - s)

Here A holds the switches, and pₖ(n) is the chance that a stay lasts 1 + n rows. The lanes hold the
steps s at which a stay may have begun, so one pass goes through all rows and needs no burn-in. It
runs in `WIDE` or `MAX_PLUS`, in which nothing underflows.

No stay is cut off at a fixed length. Two stays in one state meet the same rows from now on, so the
ratio of their terms changes only by pₖ. If pₖ is log-concave, the older can only fall further
behind, whatever the data; otherwise its gain has a known bound. So the oldest stays are dropped
once their terms are below a tolerance of the sum that allows for this bound, and never before.

`tables[order, k]` holds pₖ for order 0, its sums from n on for order 1, and their sums for order 2.
A stay that is censored at one end counts with order 1, and at both with order 2. A table runs from
the longest stay down, and ends in `LANES` zeros, which serve the stays that have not begun.
"""

import math
from typing import Any, NamedTuple

from fasthmm._kernels.numbers import WideNumber
from fasthmm._kernels.semirings import (
    Semiring,
    StateVector,
    copy_states,
    get,
    get_run,
    inverse,
    magnitude,
    one,
    put,
    rescale_states,
    rescaling,
    settled,
    sum_states,
    to_log,
    to_real,
    zeros,
)
from fasthmm._kernels.transitions import INTO, OUT_OF, Edges, multiply
from fasthmm._simd.elementary import power_of_two
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.symbolic import Real, Variable
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    _fold,
    count_from,
    flush_subnormals,
    lanes_where,
    least,
    load,
    load_integer,
    minimum,
    restore_mode,
    splat,
    store,
    where,
)
from fasthmm._typing import Array

FIRST, LAST = 1, 2  # The bits that mark a sequence's first and last row.
_ALL_LANES = 2**LANES - 1
_NEGLIGIBLE = 2.0**-60  # A posterior probability that is not worth counting.
_ROUNDING = 1e-9  # By which the chances of a stay's lengths may fail to add up to one.


class Pass(NamedTuple):
    """A model in the numbers of one semiring, as a pass in one direction takes it."""

    direction: int  # `INTO` for forward, and `OUT_OF` for backward.
    switches: Edges
    tables: Array
    limit: int  # The longest stay that is possible.
    tolerances: Array  # For each state, as a difference of `_rank`.
    opening: Array  # The weights of the states at the row where the pass begins a sequence,
    opening_order: int  # and 1 if the stay is censored there.
    closing: Array  # The same for the row where it ends one.
    closing_order: int


class Carry(NamedTuple):
    """All that a pass knows of the rows so far."""

    stays: Array  # `[k, s]` is enteringₛ(k) bₛ(k) ⋯ bₜ(k), in a ring of a power of two places.
    clock: Array  # For each state the oldest s that is kept, and then t, and the greatest t - s.
    vectors: Array  # Entering, leaving, and scratch.


class Records(NamedTuple):
    """Tables with a row for each row of data. An empty one is not wanted."""

    entering: Array
    leaving: Array
    log_predicted: Array  # log p(state | the earlier rows).


class Counts(NamedTuple):
    """What a forward pass adds up, with the help of the backward pass's records."""

    after_end: Array  # β of a stay that ends at a row: the backward pass's entering.
    from_start: Array  # β of one that begins there: its leaving.
    weights: Array  # Of each row.
    starts: Array
    switches: Array  # By edge.
    lengths: Array  # Laid out like the tables.
    gamma: Array  # `[k, lead + row]`, since a stay may have begun before the first row.
    lead: int


# The exponent of a wide number, or the logarithm.
_rank = traced(lambda number: number.parts[-1])
_load_run = traced(lambda array, *index: array.read(index, LANES))


@traced
def _sum_lanes(numbers: Any) -> Any:
    top = _fold(numbers.parts[-1], Real.at_least)
    if not isinstance(numbers, WideNumber):
        return numbers.from_parts(top)
    mantissas, exponents = numbers.parts
    return numbers.from_parts(_fold(mantissas * power_of_two(exponents - top), Real.__add__), top)


@traced
def _dot(semiring: Any, left: Any, right: Any) -> Any:
    first, second = StateVector(semiring, left), StateVector(semiring, right)
    total = Variable(semiring.constant(semiring.builder, semiring.ZERO))
    for k in first.states():
        total.value += first[k] * second[k]
    return total.value


@traced
def _running_sums(values: Real, before: Real) -> list[Real]:
    """`before` plus the lanes up to each, and the last of those sums."""
    nothing, shift = Real.of(values.builder, 0.0).broadcast(LANES), 1
    while shift < LANES:
        values = values + nothing.shuffled(values, range(LANES - shift, 2 * LANES - shift))
        shift *= 2
    return [values + before, values.part(LANES - 1) + before]


@inline
def _table(semiring: Semiring, model: Pass, order: int, k: int, now: int, s: int) -> Any:
    """The entries for the stays that began at step s and just after, if they last until `now`."""
    place = model.tables.shape[2] - LANES - 1 - (now - s)
    return get_run(semiring, model.tables, order + (0 if s else model.opening_order), k, place)


@inline
def _count_switches(
    semiring: Semiring, switches: Edges, vectors: Array, t: int, opens: bool, counts: Counts
) -> None:
    """Add the chances that a stay begins at row t, by the state before it."""
    offsets, sources, ids, probabilities = switches
    for k in range(len(counts.starts)):
        beta = get(semiring, counts.from_start[t], k)
        chance = minimum(to_real(get(semiring, vectors[0], k) * beta), 1.0)
        if opens:
            counts.starts[k] += counts.weights[t] * chance
        elif chance > _NEGLIGIBLE:
            for edge in range(offsets[INTO, k], offsets[INTO, k + 1]):
                before = get(semiring, vectors[1], sources[INTO, edge])
                joint = before * get(semiring, probabilities, ids[INTO, edge]) * beta
                counts.switches[ids[INTO, edge]] += counts.weights[t] * minimum(to_real(joint), 1.0)


@inline
def _count_stays(
    semiring: Semiring, model: Pass, carry: Carry, t: int, k: int, order: int, counts: Counts
) -> None:
    """Add the chance of each stay in k that ends at row t, to its length and to all its rows.

    γ is thus a sum of positive terms. Starts less ends would be quicker, but would cancel.
    """
    beta, now = get(semiring, counts.after_end[t], k), carry.clock[len(counts.starts)]
    if not to_real(get(semiring, carry.vectors[1], k) * beta) > _NEGLIGIBLE:
        return
    earlier, weight = 0.0, counts.weights[t]
    for s in range(carry.clock[k], now + 1, LANES):
        own = order + (0 if s else model.opening_order)
        stays = get_run(semiring, carry.stays, k, s & (carry.stays.shape[1] - 1))
        terms = stays * _table(semiring, model, order, k, now, s)
        chances = minimum(to_real(terms * beta), 1.0) * weight
        place = counts.lengths.shape[2] - LANES - 1 - (now - s)
        store(counts.lengths, _load_run(counts.lengths, own, k, place) + chances, own, k, place)
        covering, earlier = _running_sums(chances, earlier)
        covering, row = (
            where(count_from(0.0) <= float(now - s), covering, 0.0),
            counts.lead + t - now + s,
        )
        store(counts.gamma, _load_run(counts.gamma, k, row) + covering, k, row)


@kernel
def run_stays(
    semiring: Semiring,
    model: Pass,
    carry: Carry,
    marks: Array,
    emission: Array,
    shifts: Array,
    begin: int,
    end: int,
    records: Records,
    best_lengths: Array | None,
    counts: Counts | None,
) -> int:
    """Take the steps `begin` to `end` through some rows, in the direction of `model`.

    Parameters
    ----------
    marks : `FIRST` and `LAST` for each row.
    emission : bₜ(k) as `[row, k]`.
    shifts : The logs that were taken off each row. Unless it is empty, `emission` is rescaled in
        place so that each sequence has likelihood one, and the shifts add up to the true one's log.
    best_lengths : Receives the length of the stay with the largest term, by row and state.

    Returns
    -------
    The step that was reached, which is short of `end` if the tables are too short to go on.
    """
    mode, (stays, clock, vectors), tables = flush_subnormals(), carry, model.tables
    entering, leaving, predicted = vectors[0], vectors[1], vectors[2]
    n_states, newest_at, ring = len(clock) - 2, tables.shape[2] - LANES - 1, stays.shape[1] - 1
    opens_at, predicts = FIRST if model.direction == INTO else LAST, len(records.log_predicted) > 0
    step = begin
    while step < end and clock[n_states + 1] < newest_at:
        t = step if model.direction == INTO else len(marks) - 1 - step
        opens, closes = marks[t] & opens_at != 0, marks[t] & (FIRST + LAST - opens_at) != 0
        now, scale, row = clock[n_states] + 1, one(semiring), emission[t]
        if opens:  # The first stay has a vector to itself, since its table may differ.
            now = LANES - 1
            copy_states(semiring, model.opening, entering)
            for k in range(n_states):
                clock[k] = 0
        else:
            multiply(semiring, model.switches, model.direction, 0, 0, leaving, entering, None)
        if len(shifts):
            # At a first row, the largest density may belong to a state that cannot begin.
            start = model.opening if model.direction == INTO else model.closing
            size = _dot(semiring, start, row) if marks[t] & FIRST else sum_states(semiring, leaving)
            if _rank(size) > -math.inf and (marks[t] & FIRST != 0 or not opens):
                scale = magnitude(size)
                rescale_states(semiring, row, rescaling(scale), row)
        clock[n_states] = now
        if len(records.entering):
            copy_states(semiring, entering, records.entering[t])
        if counts is not None:
            _count_switches(semiring, model.switches, vectors, t, opens, counts)

        order, newest = model.closing_order if closes else 0, now & -LANES
        own_lane = 1 << (now - newest)
        earlier_lanes = 0 if opens else own_lane - 1
        for k in range(n_states):
            oldest, likelihood = load_integer(clock, k), get(semiring, row, k)
            begun = where(
                earlier_lanes, get_run(semiring, stays, k, newest & ring), zeros(semiring)
            )
            put(stays, where(own_lane, get(semiring, entering, k), begun), k, newest & ring)
            if predicts:
                ongoing = zeros(semiring)
                for s in range(oldest, now + 1, LANES):
                    table = _table(semiring, model, 1, k, now, s)
                    ongoing += get_run(semiring, stays, k, s & ring) * table
                put(predicted, _sum_lanes(ongoing), k)

            oldest_stays = settled(get_run(semiring, stays, k, oldest & ring) * likelihood)
            put(stays, oldest_stays, k, oldest & ring)
            ended = oldest_terms = oldest_stays * _table(semiring, model, order, k, now, oldest)
            best_starts = splat(float(oldest))
            for s in range(oldest + LANES, now + 1, LANES):
                weights = settled(get_run(semiring, stays, k, s & ring) * likelihood)
                put(stays, weights, k, s & ring)
                terms = weights * get_run(semiring, tables, order, k, newest_at - now + s)
                if best_lengths is not None:
                    best_starts = where(_rank(terms) > _rank(ended), float(s), best_starts)
                ended += terms
            total = _sum_lanes(ended)
            put(leaving, total, k)

            if best_lengths is not None:
                best = where(_rank(ended) == _rank(total), best_starts + count_from(0.0), math.inf)
                store(best_lengths, now + 1 - least(best), t, k)
            if counts is not None:
                _count_stays(semiring, model, carry, t, k, order, counts)
            is_behind = _rank(oldest_terms) < _rank(total) + load(model.tolerances, k)
            is_over = lanes_where(is_behind | (_rank(oldest_stays) == -math.inf)) == _ALL_LANES
            is_over |= now - oldest - LANES + 2 >= model.limit
            clock[k] = oldest + LANES * (is_over & (oldest < newest))
            if now - oldest > clock[n_states + 1]:
                clock[n_states + 1] = now - oldest

        if predicts:
            unit = inverse(sum_states(semiring, predicted))
            for k in range(n_states):
                store(records.log_predicted, to_log(get(semiring, predicted, k) * unit), t, k)
        if len(shifts):
            shifts[t] += _log_of_scale(scale)
            if closes:
                total = _dot(semiring, leaving, model.closing)
                shifts[t] += to_log(total)
                rescale_states(semiring, row, inverse(total), row)
                rescale_states(semiring, leaving, inverse(total), leaving)
        if len(records.leaving):
            copy_states(semiring, leaving, records.leaving[t])
        step += 1
    restore_mode(mode)
    return step


@traced
def _log_of_scale(scale: Any) -> Real:
    """For a `magnitude`."""
    return scale.parts[-1] * (math.log(2) if isinstance(scale, WideNumber) else 1.0)


@inline
def _next_state(
    semiring: Semiring, model: Pass, from_start: Array, state: int, uniform: float
) -> int:
    """Draw the state after `state`, or the first if that is -1. Take the best if `uniform` is."""
    offsets, targets, ids, probabilities = model.switches
    first, end = 0, len(model.tolerances)
    if state >= 0:
        first, end = load_integer(offsets, OUT_OF, state), load_integer(offsets, OUT_OF, state + 1)
    chosen, top, total = 0, -math.inf, 0.0
    for edge in range(first, end):
        if state < 0:
            k, weight = edge, get(semiring, model.closing, edge)
        else:
            k = load_integer(targets, OUT_OF, edge)
            weight = get(semiring, probabilities, ids[OUT_OF, edge])
        score = to_log(weight * get(semiring, from_start, k))
        if score > top:
            chosen, top, total = k if uniform < 0 else chosen, score, total * math.exp(top - score)
        if uniform >= 0 and score > -math.inf:  # Each candidate replaces the choice by its share.
            total += math.exp(score - top)
            share = math.exp(score - top) / total
            if uniform < share or share == 1:
                chosen, uniform = k, uniform / share
            else:
                uniform = (uniform - share) / (1 - share)
    return chosen


@kernel
def follow_best_stays(
    semiring: Semiring,
    model: Pass,
    marks: Array,
    from_start: Array,
    best_lengths: Array,
    walker: Array,
    path: Array,
) -> None:
    """Read Viterbi's path off a backward pass. `walker` keeps the state and its rows to go."""
    state, n_left = walker[0], walker[1]
    for t in range(len(marks)):
        if marks[t] & FIRST:
            state, n_left = -1, 0
        if n_left == 0:
            state = _next_state(semiring, model, from_start[t], state, -1.0)
            n_left = load_integer(best_lengths, t, state)
        path[t], n_left = state, n_left - 1
    walker[0], walker[1] = state, n_left


@kernel
def draw_stays(
    semiring: Semiring,
    model: Pass,
    marks: Array,
    emission: Array,
    records: Records,
    uniforms: Array,
    walkers: Array,
    paths: Array,
) -> None:
    """Draw paths from the posterior, stay by stay, with the records of a backward pass.

    `uniforms` has two for each path and row. Each row of `walkers` keeps the state, the age of its
    stay (-1 if it is over), the order of its table, the chance that is yet to be passed before it
    ends, and the weight of its rows so far.
    """
    newest_at = model.tables.shape[2] - LANES - 1
    for path in range(len(paths)):
        own = walkers[path]
        state, age, order, left = int(own[0]), int(own[1]), int(own[2]), own[3]
        weight = get(semiring, own[4:], 0)
        for t in range(len(marks)):
            if marks[t] & FIRST:
                state = age = -1
            if age < 0:
                order = model.closing_order if state < 0 else 0
                state = _next_state(
                    semiring, model, records.leaving[t], state, uniforms[path, t, 0]
                )
                age, left = 0, uniforms[path, t, 1] * (1 - _ROUNDING)
                weight = inverse(get(semiring, records.leaving[t], state))
            paths[path, t] = state
            weight = settled(weight * get(semiring, emission[t], state))
            ending = weight * get(semiring, model.tables, order, state, newest_at - age)
            left -= to_real(ending * get(semiring, records.entering[t], state))
            age = -1 if left < 0 or age == newest_at else age + 1
        own[0], own[1], own[2], own[3] = state, age, order, left
        put(own[4:], weight, 0)


@kernel
def walk_stays(
    hazards: Array, switches: Array, ages: Array, orders: Array, uniforms: Array, paths: Array
) -> None:
    """Draw `paths[:, 1:]`, given their first states, and the ages and orders of those stays.

    `hazards[order, k, age]` is the chance that a stay ends there, and `switches` has cumulative
    rows. Each row takes one uniform number, whose remainder chooses the next state.
    """
    for path in range(len(paths)):
        state, age, order = paths[path, 0], ages[path], orders[path]
        for t in range(1, paths.shape[1]):
            hazard = hazards[order, state, age] if age < hazards.shape[2] else 1.0
            if uniforms[path, t] < hazard:
                row = switches[state]
                target = uniforms[path, t] / hazard * row[len(row) - 1]
                state = age = order = 0
                while row[state] <= target and row[state] < row[len(row) - 1]:
                    state += 1
            else:
                age += 1
            paths[path, t] = state
