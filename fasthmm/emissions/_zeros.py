"""A mass at zero: with the chance p₀ a value is 0, and otherwise it comes from the family.

A family of counts has zeros of its own too, with the chance f₀. It sees the positive counts alone,
and its M-step is told how many of the zeros it has to explain.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import load, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions._by_column import LEAST_WEIGHT, ByColumn, log_terms, share

ZERO_MASS = Parameter("zero_mass", "e", "probability")


class WithZeroMass(ByColumn):
    """`zero_mass` is False for none, True for one that is to be fitted, or p₀."""

    zero_mass: Values

    @property
    def has_zeros(self) -> bool:  # type: ignore[override]
        return self.zero_mass is not False and self.zero_mass is not np.False_

    def values(self) -> dict[str, Any]:
        values = super().values()
        if self.zero_mass is True or self.zero_mass is np.True_:
            values["zero_mass"] = None
        return values

    def checked(self, n_states: int) -> Self:
        family = self.with_values(self.values()) if self.has_zeros else self
        return super(WithZeroMass, family).checked(n_states)

    def _with_first_mass(self, n_states: int, data: Dataset, part: float) -> Self:
        """A copy whose mass, if it has one, is a `part` of the data's share of zeros."""
        if not self.has_zeros:
            return self
        shares = ((data.values == 0).sum(axis=0) + 0.5) / ((data.values >= 0).sum(axis=0) + 1)
        return self.replace(zero_mass=np.tile(part * shares, (n_states, 1)))

    def _zeroed(self, draws: Array, states: Array, rng: np.random.Generator) -> Array:
        if self.has_zeros:
            draws[rng.random(draws.shape) < self.zero_mass.take(states, axis=0)] = 0
        return draws

    def _cdf_with_mass(self, values: Array, without: Array) -> Array:
        if not self.has_zeros:
            return without
        return np.where(values[:, None] < 0, 0.0, self.zero_mass + (1 - self.zero_mass) * without)


class _Rows(NamedTuple):
    of_family: Any
    outcomes: Array  # For each column 1 where it is zero, and then 1 where it is positive.


class ZeroInflatedLikelihoods(Likelihoods):
    """`positive` must allow for gaps. The sum "outcomes" is `(K, 2, D)`: zeros, and the others."""

    def __init__(self, positive: Any, log_own_zeros: Array, zero_mass: Array) -> None:
        self.positive, self.terms = positive, np.empty((len(zero_mass), 2, zero_mass.shape[1]))
        _find_terms(log_own_zeros, zero_mass, self.terms)
        self.width = positive.width + 2 * zero_mass.shape[1]
        self.cost = positive.cost + 2.0 * zero_mass.shape[1] + 0.4 * zero_mass.size
        self.n_statistics = positive.n_statistics + self.terms.size

    def read(self, window: Window) -> _Rows:
        values = window.gather(self.positive.values)
        _take_zeros_out(values, outcomes := window.buffer(2 * values.shape[1]))
        return _Rows(self.positive.observe(window, values), outcomes)

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        self.positive.log_density(window, observed.of_family, out)
        _add_terms(observed.outcomes, self.terms.reshape(len(self.terms), -1), out)

    def new_statistics(self) -> Statistics:
        return self.positive.new_statistics() | {"outcomes": recordable.zeros(self.terms.shape)}

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        self.positive.accumulate(window, observed.of_family, weights, sums)
        outcomes = sums["outcomes"].reshape(len(self.terms), -1)
        window.add_outer_products(weights, observed.outcomes, outcomes)


@kernel
def _take_zeros_out(values: Array, outcomes: Array) -> None:
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            value = load(values, t, d)
            store(outcomes, where(value == 0.0, 1.0, 0.0), t, d)
            store(outcomes, where(value > 0.0, 1.0, 0.0), t, size + d)
            store(values, where(value > 0.0, value, math.nan), t, d)


@kernel
def _find_terms(log_own_zeros: Array, zero_mass: Array, terms: Array) -> None:
    for k in range(len(terms)):
        for d in range(terms.shape[2]):
            mass, log_own = zero_mass[k, d], log_own_zeros[k, d]
            terms[k, 0, d] = math.log(mass + (1 - mass) * math.exp(log_own)) if mass else log_own
            terms[k, 1, d] = math.log1p(-mass)


@kernel
def _add_terms(outcomes: Array, terms: Array, out: Array) -> None:
    for t in range(len(out)):
        for k in range(len(terms)):
            density = load(out, t, k)
            for i in range(terms.shape[1]):
                density += where(load(outcomes, t, i) > 0.0, load(terms, k, i), 0.0)
            store(out, density, t, k)


def q_of_outcomes(
    outcomes: Array, log_own_zeros: Array, zero_mass: Array
) -> tuple[float, Array, Array]:
    """What a mass adds to the Q of the positive counts, and its gradients by log f₀ and by p₀."""
    _find_terms(log_own_zeros, zero_mass, terms := np.empty(outcomes.shape))
    zeros, log_chances = outcomes[:, 0], terms[:, 0]
    value, down = log_terms(outcomes[:, 1], 1 - zero_mass)
    explained = zeros * np.exp(terms[:, 1] + log_own_zeros - log_chances)
    up = -zeros * np.expm1(log_own_zeros) * np.exp(np.minimum(-log_chances, 600))
    return value + float((zeros * log_chances).sum()), explained, up - down


@inline
def _expected(log_own: float, zeros: float, others: float, mass: float, fits_mass: bool) -> float:
    """How many of the zeros are the family's own, under `mass` or else under the likeliest."""
    own = math.exp(log_own)
    if not fits_mass:
        return zeros * (1 - mass) * own / (mass + (1 - mass) * own) if mass else zeros
    expected = others * own / math.fabs(math.expm1(log_own))
    return expected if expected < zeros else zeros


@inline
def explain_zeros(
    refit: Any,
    arguments: Any,
    log_own: float,
    zeros: float,
    others: float,
    mass: float,
    fits_mass: bool,
) -> tuple[float, float]:
    """The family's own zeros at the maximum, and the likeliest mass.

    `refit(n, arguments)` is log f₀ after an M-step with n zeros, and `log_own` the old one. The
    result is the n that expects itself. EM would crawl to it, so this brackets it.
    """
    near = _expected(log_own, zeros, others, mass, fits_mass)
    far = near_gap = far_gap = 0.0
    point = near
    for turn in range(100 if zeros > LEAST_WEIGHT else 0):
        gap = _expected(refit(point, arguments), zeros, others, mass, fits_mass) - point
        if math.fabs(gap) <= 1e-14 * (point + others):
            break
        if not far_gap and (turn == 0 or (gap > 0) == (near_gap > 0)):  # Strides that grow.
            near, near_gap, point = point, gap, point + gap * 4.0 ** (turn + 1)
            point = 0.0 if point < 0 else point if point < zeros else zeros
            continue
        if far_gap and (gap > 0) == (far_gap > 0):  # The Illinois rule frees a stuck end.
            near_gap /= 2
        elif far_gap:
            near, near_gap = far, far_gap
        far, far_gap = point, gap
        point = far - far_gap * (far - near) / (far_gap - near_gap)
        if math.fabs(point - far) <= 1e-12 * (point + others):
            break
    return point, share(zeros - point if point < zeros else 0.0, others + point, mass)
