"""Whole paths from the posterior: filter forward, then draw backward."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._data.arguments import read_lengths
from fasthmm._data.checks import require_result_fits
from fasthmm._data.covariates import Covariates
from fasthmm._data.tables import join_arrays
from fasthmm._engine import ImpossibleSequence, stays
from fasthmm._inference.edges import TransitionEdges
from fasthmm._inference.filtering import CONTINUES, Chunk, ChunkedFilter
from fasthmm._model.labels import ending_in_last
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations, read_data
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load_integer
from fasthmm._typing import Array
from fasthmm.emissions.categorical import Categorical
from fasthmm.transitions.start import FreeStart


def read_bounds(lengths: Any, n_samples: int) -> Array:
    """The row offsets of sequences that are to be drawn. An `n_samples` of 1 is the default."""
    sizes = checks.as_floats(lengths, "lengths")
    checks.require_between(sizes, "lengths", "finite and positive", 0.0)
    require_result_fits(n_rows := math.ceil(sizes.sum()), 1, "a sample with these lengths")
    if n_samples not in (1, n_rows):
        raise ValueError(f"lengths sum to {n_rows}, but n_samples is {n_samples}")
    return read_lengths(lengths, n_rows)


def sample(
    model: Model,
    bounds: Array,
    first: int | None,
    covariates: Covariates | None,
    must_end: bool,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """The rows and the states of sequences, each from the state `first` if that is given."""
    paths, emission, ends = [], model.emission, bounds.tolist()
    if not ends[-1]:
        return emission.sample_at(states := np.empty(0, np.int64), None, rng), states
    pieces = []
    for begin, end in pairwise(ends):
        own = covariates and covariates[begin:end]
        paths.append(sample_path(model, end - begin, first, own, must_end, rng))
        if emission.n_lags:  # No sequence may see the rows of the one before.
            pieces.append(emission.sample_at(paths[-1], own, rng))
    states = join_arrays(paths)
    return join_arrays(pieces) if pieces else emission.sample_at(states, covariates, rng), states


def sample_path(
    model: Model,
    n_rows: int,
    first: int | None,
    covariates: Covariates | None,
    must_end: bool,
    rng: np.random.Generator,
) -> Array:
    """The states of one sequence. Rows before the chain begins show its first state."""
    n_before = min(model.emission.n_stateless, n_rows - 1)
    draw = _sample_to_end if must_end else Model.sample_states
    if not n_before:
        return draw(model, n_rows, first, covariates, rng)
    path = draw(model, n_rows - n_before, first, covariates and covariates[n_before:], rng)
    return np.append(path[:1].repeat(n_before), path)


def _sample_to_end(
    model: Model,
    n_rows: int,
    first: int | None,
    covariates: Covariates | None,
    rng: np.random.Generator,
) -> Array:
    """A path of the chain given that it ends in the last state, from `first` if that is given.

    That is a draw from the posterior, for rows that say nothing but this.
    """
    n_states, bounds = model.n_states, np.array([0, n_rows])
    start = model.start if first is None else FreeStart(np.eye(1, n_states, first)[0])
    silent = model._replace(start=start, emission=Categorical(np.ones((n_states, 1))))
    data = read_data(silent.emission, np.zeros((n_rows, 1), np.uint8), None, None, 1)
    observed = Observations(data, ending_in_last(None, bounds, n_states), None, covariates, 0, 1)
    try:
        with np.errstate(under="ignore"):
            return sample_paths(ChunkedFilter(silent, observed), 1, rng)[0]
    except ImpossibleSequence:
        raise ValueError(
            f"must_end=True, but no path reaches state {n_states - 1} in {n_rows} rows"
        ) from None


def sample_paths(chunked: ChunkedFilter, n_paths: int, rng: np.random.Generator) -> Array:
    """`(n_paths, T)` independent draws from p(path | x)."""
    n_rows = chunked.observed.n_rows
    require_result_fits(n_paths, n_rows, f"n_paths={n_paths:,} paths of {n_rows:,} rows")
    paths = np.empty((n_paths, n_rows), np.int64)
    if chunked.model.transitions.has_durations:
        chunked.observed.possible(chunked.whole, stays.draw_paths(chunked.whole, rng, paths))
        return paths
    transitions = TransitionEdges(chunked.model, chunked.observed.transition_inputs, in_logs=True)
    for chunk, table in chunked.backward(chunked.log_filtered):
        draw_chunk(transitions, chunk, table, chunked.roles(chunk), rng, paths)
    return chunked.visible(paths)


def draw_chunk(
    transitions: TransitionEdges,
    chunk: Chunk,
    table: Array,
    roles: Array,
    rng: np.random.Generator,
    paths: Array,
) -> None:
    """Fill a chunk's columns of `paths`, given its log filter and the columns after it."""
    n_paths, n_states = len(paths), table.shape[1]
    states = paths[:, chunk.end - 1].copy()  # Unset, and unused, unless the chunk pauses.
    scratch = (np.empty(n_states + 1, np.int64), np.empty(transitions.n_edges + n_states))
    for begin, end in transitions.stretches(
        chunk.begin, chunk.end - chunk.pauses, n_paths, backward=True
    ):
        rows = slice(begin - chunk.begin, end - chunk.begin)
        uniforms, edges = rng.random((end - begin, n_paths)), transitions.into(begin + 1, end + 1)
        _draw_back(*edges, table[rows], roles[rows], uniforms, *scratch, states, begin, paths)


@kernel
def _draw_back(
    offsets: Array,
    sources: Array,
    log_weights: Array,
    log_filtered: Array,
    roles: Array,
    uniforms: Array,
    summed_at: Array,
    cumulative: Array,
    states: Array,
    first_row: int,
    paths: Array,
) -> None:
    """Take `states` back through the rows. Paths that share a state share its running sums.

    The end of a sequence acts as an extra state, which every state leads to.
    """
    n_states, n_edges = log_filtered.shape[1], len(sources)
    for state in range(n_states + 1):
        summed_at[state] = -1
    for back in range(len(log_filtered)):
        t = len(log_filtered) - 1 - back
        step, ends = min(t, len(log_weights) - 1), roles[t] != CONTINUES
        for path in range(len(states)):
            later = n_states if ends else states[path]
            first = offsets[later]
            last = n_edges + n_states if ends else offsets[later + 1]
            if summed_at[later] != t:
                summed_at[later], largest, total = t, -math.inf, 0.0
                for edge in range(first, last):
                    if ends:
                        cumulative[edge] = log_filtered[t, edge - first]
                    else:
                        cumulative[edge] = log_filtered[t, sources[edge]] + log_weights[step, edge]
                    largest = max(largest, cumulative[edge])
                for edge in range(first, last):
                    total += math.exp(cumulative[edge] - largest)
                    cumulative[edge] = total
            # Below the total, so that no draw lands on an edge of weight zero.
            target = uniforms[back, path] * cumulative[last - 1]
            edge, remaining = int(first), last - first
            while remaining > 1:
                half = remaining // 2
                edge += half * (cumulative[edge + half - 1] <= target)
                remaining -= half
            states[path] = edge - first if ends else load_integer(sources, edge)
            paths[path, first_row + t] = states[path]
