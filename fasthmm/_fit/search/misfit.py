"""Find the rows and stretches that a model explains badly, in bounded memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fasthmm import _engine as engine
from fasthmm._engine import Likelihoods, Statistics, Window, Wrapped
from fasthmm._fit.search.assigned import log_densities, posteriors
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, maximum, splat, store, where
from fasthmm._typing import Array

STRETCH_ROWS = 32
_FEW_ROWS, _MOST_RARE_STATES = 100, 8  # A state is rare if the sample has few rows of it.
_CLIP = 3.0  # Deviations that one row may add to a stretch, lest outliers hide an episode.


class Residuals:
    """Each row's log-density in its state, less the mean in that state of the rows of a sample.

    A state that the model lacks shows as low residuals or, if it is a quiet one, as high ones.
    """

    def __init__(self, model: Model, sample: Observations, shares: Array | None = None) -> None:
        """`shares` are the sample's posteriors, if they are at hand."""
        shares = posteriors(model, sample) if shares is None else shares
        data, self.model = sample.data, model
        densities = log_densities(model.emission, data, model.n_states)
        terms = np.multiply(shares, densities, out=np.zeros_like(shares), where=shares > 0)
        sizes = np.einsum("tk->k", shares)
        self.usual = np.einsum("tk->k", terms) / np.maximum(sizes, 1e-100)
        rarest = np.argsort(sizes, kind="stable")[:_MOST_RARE_STATES]
        self.rare_states = rarest[sizes[rarest] < _FEW_ROWS]
        self.of_sample = np.einsum("tk->t", terms) - np.einsum("tk,k->t", shares, self.usual)
        # For a normal distribution the mean deviation is about 0.5, and outliers barely move it.
        self.deviation = 1.5 * float(np.minimum(abs(self.of_sample), 10 * data.n_columns).mean())

    def of(self, observed: Observations) -> tuple[Array, Array]:
        """The residual and the likeliest state of each row."""
        problem, out = observed.problem(self.model), np.zeros((observed.n_rows, 2))
        usual = self.usual.repeat(n_substates := problem.chain.n_substates)
        writing = _WritingResiduals(problem.likelihoods, usual, out)
        engine.expect(problem._replace(likelihoods=writing))
        return out[:, 0], out[:, 1] // n_substates

    def clipped(self, residuals: Array) -> Array:
        return residuals.clip(-_CLIP * self.deviation, _CLIP * self.deviation)


class _WritingResiduals(Wrapped):
    """Writes each row's residual and state to `out`, in place of adding up statistics."""

    def __init__(self, likelihoods: Likelihoods, usual: Array, out: Array) -> None:
        super().__init__(likelihoods)
        self.usual, self.out, self.width = usual, out, likelihoods.width + len(usual) + 2

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        densities, residuals = window.buffer(len(self.usual)), window.buffer(2)
        self.likelihoods.log_density(window, observed, densities)
        own = slice(window.begin, window.end)
        _residuals(weights[own], densities[own], self.usual, residuals[own])
        window.scatter(residuals, self.out)


@kernel
def _residuals(gamma: Array, densities: Array, usual: Array, out: Array) -> None:
    """For each step, Σₖ γ(k) (log-density(k) - usual(k)), and then the likeliest state."""
    for t in range(len(out)):
        residual = top = likeliest = splat(0.0)
        for k in range(len(usual)):
            weight = load(gamma, t, k)
            residual += where(weight > 0.0, weight * (load(densities, t, k) - usual[k]), 0.0)
            likeliest, top = where(weight > top, splat(float(k)), likeliest), maximum(weight, top)
        store(out, residual, t, 0)
        store(out, likeliest, t, 1)


class Stretches(NamedTuple):
    """Row ranges, and how much a sample needs each of them.

    That is by its worst row, its low mean, its high mean, and a visit to each rare state. Without
    such visits a rare state would look needless, and one that stands for two would never be split.
    """

    starts: Array
    stops: Array
    badness: Array  # (kinds, stretches)


def worst_stretches(
    residuals: Residuals, count: int, with_misfits: bool, observed: Observations
) -> Stretches:
    """At most `count` stretches for each kind of badness, in the order of their rows."""
    found: list[Stretches] = []
    for first, chunk in observed.chunks():
        (by_row, states), (starts, stops) = residuals.of(chunk), chunk.cut(STRETCH_ROWS)
        score = np.add.reduceat(residuals.clipped(by_row), starts) / np.sqrt(stops - starts)
        # Rounded, so that equal stretches rank alike however the data is divided.
        badness = np.array([-np.minimum.reduceat(by_row, starts), -score, score]).round(6)
        lots = 1 + (badness[2] * 1000) % 1  # As good as random.
        visits = [np.logical_or.reduceat(states == k, starts) * lots for k in residuals.rare_states]
        badness = np.array([*badness, *visits] if with_misfits else visits)
        found = [worst_of([*found, Stretches(first + starts, first + stops, badness)], count)]
    return found[0]


def worst_of(parts: Iterable[Stretches], count: int) -> Stretches:
    starts, stops, badness = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
    kept = np.unique(np.argsort(-badness, kind="stable")[:, :count])
    return Stretches(starts[kept], stops[kept], badness[:, kept])
