"""Guesses at the state of each row of a sample. Each kind suits other data."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fasthmm._fit.search.features import Features, moving_average, project
from fasthmm._fit.search.ties import LEAST_TIES
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

Kind = Callable[[Features, int, np.random.Generator], Array]

_CLUSTERED_ROWS, _ROWS_PER_CLUSTER = 1000, 100
_CELLS_OF_A_SPLIT = 6
_COPIES = 128  # Of all cells together, which stand in for the rows in k-means.
_MOST_MATCHED = 1000  # Matching takes a table of states by states.
_MOST_CELLS, _LLOYD_STEPS = 64, 8
_NO_SEEDS = np.empty(0)


def by_level(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    return _k_means(features.plain, n_states, rng)


def by_first_columns(
    features: Features, width: int, n_states: int, rng: np.random.Generator
) -> Array:
    """By level alone, for a family that has more features after the `width` of the data."""
    return _k_means(features.plain[:, :width], n_states, rng)


def by_few_columns(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states that differ in some columns, which others would drown."""
    width = features.plain.shape[1]
    first = rng.integers(width) * rng.integers(2)  # A family's first features are its levels.
    return _k_means(features.plain[:, first : first + rng.geometric(0.5)], n_states, rng)


def by_neighbourhood(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states that last: averages over a few rows tell them apart where single rows do not."""
    return _k_means(moving_average(features.rich, int(rng.integers(4, 16))), n_states, rng)


def by_era(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states that last long and differ little."""
    longest = min(max(len(features.rich) / (8 * n_states), 4), 512)
    width = round(longest * math.exp(-2 * rng.random())) + 1
    return _k_means(moving_average(features.rich, width), n_states, rng)


def by_dynamics(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states that switch fast but in a pattern, as vowels and consonants do."""
    return _k_means(features.predictable[:, : n_states - 1], n_states, rng)


def by_role(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states with several modes: small clusters, grouped by what comes before and after."""
    n_cells = min(int(rng.integers(2, 5)) * n_states + 1, _MOST_CELLS)
    cells = _k_means(features.plain, n_cells, rng)
    return _grouped(_roles(cells), cells, n_states, rng)


def halved_by_level(features: Features, rows: Array, rng: np.random.Generator) -> Array:
    return _k_means(features.plain[rows], 2, rng)


def halved_by_role(features: Features, path: Array, rows: Array, rng: np.random.Generator) -> Array:
    """Like `by_role` for two states, on `rows` alone. The other rows have the states of `path`."""
    cells = path + _CELLS_OF_A_SPLIT
    cells[rows] = _k_means(features.plain[rows], _CELLS_OF_A_SPLIT, rng)
    return _grouped(_roles(cells), cells[rows], 2, rng)


def subdivided(features: Features, path: Array, n_parts: int, rng: np.random.Generator) -> Array:
    """For each row, `n_parts` times its state, plus its cluster among the rows of that state."""
    labels = path * n_parts
    for state in np.unique(path):
        rows = np.flatnonzero(path == state)
        labels[rows] += _k_means(features.plain[rows], n_parts, rng)
    return labels


def _roles(cells: Array) -> Array:
    """For each cell, how often it leads to each other cell, and follows it."""
    n_cells = cells.max() + 1
    counts, sizes = count_transitions(cells, n_cells), np.bincount(cells) + 1
    return np.hstack([counts / np.sqrt(sizes), counts.T / np.sqrt(sizes)]) / sizes[:, None]


def _grouped(points: Array, cells: Array, n_states: int, rng: np.random.Generator) -> Array:
    """k-means of `points[cells]`, on a few copies of each point in proportion to its rows."""
    copies = -(-np.bincount(cells, minlength=len(points)) * _COPIES // len(cells))
    return _k_means(points.repeat(copies, axis=0), n_states, rng)[copies.cumsum() - 1][cells]


def count_transitions(path: Array, n_states: int) -> Array:
    counts = np.bincount(path[:-1] * n_states + path[1:], minlength=n_states**2)
    return counts.reshape(n_states, n_states)


def by_quantile(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """Slices of random sizes across a random direction."""
    scores = project(features.narrow, rng.standard_normal(features.narrow.shape[1:]))
    return _sliced(scores, n_states, rng)


def by_spread(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """For states that differ only in variance."""
    # The widest state can shift the mean further than the tight ones spread.
    middle = len(features.plain) // 2
    offsets = features.plain - np.partition(features.plain, middle, axis=0)[middle]
    sizes = np.einsum("td,td->t", offsets, offsets)
    return _sliced(moving_average(sizes, int(rng.integers(1, 8))), n_states, rng)


def by_chance(features: Features, n_states: int, rng: np.random.Generator) -> Array:
    """The nearest of some random rows, and for a third of the rows any state."""
    points = features.narrow
    labels = _nearest(points, points[rng.integers(len(points), size=n_states)])
    anywhere = rng.integers(n_states, size=len(points))
    return np.where(rng.random(len(points)) < 1 / 3, anywhere, labels)


KINDS: tuple[Kind, ...] = (
    by_level,
    by_dynamics,
    by_spread,
    by_neighbourhood,
    by_role,
    by_few_columns,
    by_era,
    by_quantile,
    by_chance,
)


def by_progress(progress: Array, n_states: int, rng: np.random.Generator | None) -> Array:
    """Segments of each sequence, for left-to-right models: equal ones, or else random ones."""
    shares = np.full(n_states, 1 / n_states) if rng is None else rng.dirichlet([2] * n_states)
    return shares.cumsum()[:-1].searchsorted(progress, "right")


def by_ties(features: Features, n_states: int, rng: np.random.Generator) -> Iterator[Array]:
    """A state of its own for the commonest row, then for the two commonest, if they recur often."""
    points = features.narrow
    scores = project(points, rng.standard_normal(points.shape[1:]))
    values, counts = np.unique(scores, return_counts=True)
    labels = np.full(len(points), -1)
    for state, rank in enumerate(np.argsort(-counts, kind="stable")[: min(n_states - 1, 2)]):
        if counts[rank] < LEAST_TIES:
            return
        labels[scores == values[rank]] = state
        guess, rest = labels.copy(), labels < 0
        guess[rest] = state + 1 + _k_means(points[rest], n_states - state - 1, rng)
        yield guess


def by_example(features: Features, known: Array, n_states: int) -> Array:
    """The state whose labelled rows lie nearest on average. Every state must have some."""
    centres = np.zeros((n_states, features.plain.shape[1]))
    np.add.at(centres, known[known >= 0], features.plain[known >= 0])
    return _nearest(features.plain, centres / np.bincount(known[known >= 0])[:, None])


def agreeing(labels: Array, known: Array, n_states: int) -> Array:
    """`labels`, renamed to match the known states as well as they can, and then overruled."""
    from scipy.optimize import linear_sum_assignment

    seen = known >= 0
    if n_states > _MOST_MATCHED:
        return np.where(seen, known, labels)
    states, ranks = np.unique(known[seen], return_inverse=True)
    votes = np.bincount(ranks * n_states + labels[seen], minlength=len(states) * n_states)
    clusters = linear_sum_assignment(votes.reshape(-1, n_states), maximize=True)[1]
    names, everything = np.empty(n_states, np.int64), np.arange(n_states)
    names[clusters] = states
    names[np.setdiff1d(everything, clusters)] = np.setdiff1d(everything, states)
    return np.where(seen, known, names[labels])


def allowed_by(labels: Array, mask: Array, n_states: int) -> Array:
    """Like `agreeing`, for a `(T, K)` mask of the allowed states."""
    from scipy.optimize import linear_sum_assignment

    if n_states <= _MOST_MATCHED:
        votes = [np.bincount(labels, allowed, n_states) for allowed in mask.T]
        labels = linear_sum_assignment(np.transpose(votes), maximize=True)[1][labels]
    return np.where(mask[np.arange(len(labels)), labels], labels, mask.argmax(axis=1))


def in_time_order(labels: Array, progress: Array, n_states: int) -> Array:
    """`labels`, renamed by their mean `progress`. One that no row has keeps its place."""
    counts, times = np.bincount(labels, None, n_states), np.bincount(labels, progress, n_states)
    used, names = np.flatnonzero(counts), np.arange(n_states)
    names[used[np.argsort(times[used] / counts[used], kind="stable")]] = used
    return names[labels]


def _sliced(scores: Array, n_states: int, rng: np.random.Generator) -> Array:
    ends = rng.dirichlet([4] * n_states).cumsum()[:-1] * (len(scores) - 1)
    return np.sort(scores)[ends.astype(np.int64)].searchsorted(scores)


def _nearest(points: Array, centres: Array) -> Array:
    return _clustered(points, np.array(centres, order="C"), _NO_SEEDS, 0)


def _k_means(points: Array, n_states: int, rng: np.random.Generator) -> Array:
    """scikit-learn's would cost more than the EM steps, and set thread limits for the process."""
    if len(points) <= n_states or n_states == 1:
        return np.arange(len(points)) % n_states
    chosen, most = points, _CLUSTERED_ROWS + _ROWS_PER_CLUSTER * n_states
    if len(points) > most:
        chosen = points.take(rng.choice(len(points), most, replace=False, shuffle=False), axis=0)
    centres = np.empty((n_states, points.shape[1]))
    labels = _clustered(chosen, centres, rng.random(n_states), _LLOYD_STEPS)
    return labels if chosen is points else _nearest(points, centres)


def _clustered(points: Array, centres: Array, uniforms: Array, n_steps: int) -> Array:
    labels, sums = np.zeros(len(points), np.int64), np.empty((len(centres), points.shape[1] + 1))
    columns, scratch = np.array(points.T, order="C"), np.empty((2, len(points)))
    _lloyd(columns, uniforms, n_steps, centres, sums, scratch[0], scratch[1], labels)
    return labels


@kernel
def _lloyd(
    columns: Array,
    uniforms: Array,
    n_steps: int,
    centres: Array,
    sums: Array,
    trial: Array,
    distances: Array,
    labels: Array,
) -> None:
    """Take `n_steps` of k-means on `(D, points)`, and label each point by its nearest centre.

    With `uniforms`, the first centres are drawn as in k-means++. The other arrays are scratch.
    """
    width, n_points = columns.shape
    for step in range(n_steps + 1):
        for k in range(len(centres)):
            if step == 0 and len(uniforms):
                left, drawn = 0.0, 0 if k else int(uniforms[0] * n_points)
                for t in range(n_points if k else 0):
                    left += uniforms[k] * distances[t]
                while k and drawn < n_points - 1 and left > distances[drawn]:
                    left, drawn = left - distances[drawn], drawn + 1
                for d in range(width):
                    centres[k, d] = columns[d, drawn]
            for d in range(width):
                centre = centres[k, d]
                for t in range(n_points):
                    gap = columns[d, t] - centre
                    trial[t] = gap * gap + (trial[t] if d else 0.0)
            for t in range(n_points):
                is_nearer = k == 0 or trial[t] < distances[t]
                labels[t] = k if is_nearer else labels[t]
                distances[t] = trial[t] if is_nearer else distances[t]
            for d in range(width + 1):
                sums[k, d] = 0.0
        if step == n_steps:
            return
        for t in range(n_points):
            sums[labels[t], width] += 1
            for d in range(width):
                sums[labels[t], d] += columns[d, t]
        has_moved = False
        for k in range(len(centres)):
            for d in range(width if sums[k, width] else 0):
                mean = sums[k, d] / sums[k, width]
                has_moved, centres[k, d] = has_moved or mean != centres[k, d], mean
        if not has_moved:
            return
