"""Counts of events that come at a steady rate in each state."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model import discrete
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import load, minimum, splat, store
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import COUNT_LIMIT, LEAST_WEIGHT
from fasthmm.emissions._linear import (
    LinearLikelihoods,
    Observed,
    add_poisson_densities,
    find_count_terms,
    put_counts,
)
from fasthmm.emissions._zeros import (
    ZERO_MASS,
    WithZeroMass,
    ZeroInflatedLikelihoods,
    explain_zeros,
    q_of_outcomes,
)

_PARAMETERS = (Parameter("lambdas", "l", "non-negative"), ZERO_MASS)


@dataclass(eq=False)
class Poisson(WithZeroMass):
    """Counts of events at a steady rate, with probability λˣ exp(-λ) / x!.

    The columns are independent given the state. Within a state, a fit estimates λ as
    (`lambdas_prior` + events) / (`lambdas_weight` + rows).

    Parameters
    ----------
    lambdas : array-like of shape (K, D) or (K,), optional
        λ, the mean count. Its letter in `params` is "l".
    lambdas_prior : float or array-like of shape (K, D) or (K,), default 0
        The prior's number of events.
    lambdas_weight : float or array-like of shape (K, D) or (K,), default 0
        The prior's number of rows.
    zero_mass : bool or array-like of shape (K, D) or (K,), default False
        The chance of an extra zero, which takes the place of a count. True has it fitted.

    Examples
    --------
    >>> from fasthmm.emissions import Poisson
    >>> model = fasthmm.HMM(2, Poisson()).fit([0, 1, 9, 12], states=[0, 0, 1, 1])
    >>> model.emission_.lambdas.ravel()
    array([ 0.5, 10.5])
    """

    lambdas: Values = None
    lambdas_prior: Values = 0.0
    lambdas_weight: Values = 0.0
    zero_mass: Values = False

    discrete = True
    is_recordable = True
    _prior: Array = field(init=False, repr=False)  # Events and then rows, each `(K, D)`.

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[: 1 + self.has_zeros]

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        columns.require_counts(data)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        def by_state(name: str) -> Array:
            value = checks.as_floats(getattr(self, name), name)
            checks.require_non_negative(value, name)
            value = value[:, None] if value.shape == (n_states,) else value
            return checks.broadcast(value, name, (n_states, data.n_columns))

        family = super().prepare(n_states, data)
        prior = np.array([by_state("lambdas_prior"), by_state("lambdas_weight")], order="C")
        return family.replace(_prior=prior)

    def states_are_alike(self) -> bool:
        return not np.ptp(self._prior, axis=1).any()

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        lambdas = np.tile(columns.column_means(data.values, 0.5), (n_states, 1))
        return self.replace(lambdas=lambdas)._with_first_mass(n_states, data, 0.5)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        own = _PoissonLikelihoods(self.lambdas, data, self.has_zeros)
        if not self.has_zeros:
            return own
        log_zeros = recordable.rearranged(own.terms, lambda terms: terms[:, 1])
        return ZeroInflatedLikelihoods(own, log_zeros, self.zero_mass)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        family, features = self, sums["features"]
        if self.has_zeros:
            features, mass = recordable.copy(features), recordable.copy(self.zero_mass)
            fits = "lambdas" in free, "zero_mass" in free
            _add_own_zeros(sums["outcomes"], self._prior, self.lambdas, *fits, features, mass)
            family = self.replace(zero_mass=mass) if fits[1] else self
        if "lambdas" not in free:
            return family
        _maximize(features, self._prior, self.lambdas, new := np.empty(self.lambdas.shape))
        return family.replace(lambdas=new)

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        events, rows = sums["features"].transpose(1, 0, 2)
        return {"post": rows.max(axis=1), "obs": events.copy()}

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        features = sums["features"].copy()
        features[:, 0], features[:, 1] = named["obs"], named["post"][:, None]
        return sums | {"features": features}

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        events, rows = sums["features"].transpose(1, 0, 2) + self._prior
        value, slopes = columns.log_terms(events, self.lambdas)
        value -= float((rows * self.lambdas).sum())
        if not self.has_zeros:
            return value, {"lambdas": slopes - rows}
        more, zeros, by_mass = q_of_outcomes(sums["outcomes"], -self.lambdas, self.zero_mass)
        return value + more, {"lambdas": slopes - rows - zeros, "zero_mass": by_mass}

    def embed(self, data: Dataset) -> Array:
        """Square roots, whose spread is the same at any rate."""
        return np.sqrt(data.values, dtype=np.float64)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        top = self.lambdas.max()
        size = int(top + 10 * np.sqrt(top)) + 20  # The tail beyond is below 2**-53.
        if size > len(columns.log_factorials()) or size * len(self.lambdas) > len(states):
            return self._zeroed(rng.poisson(self.lambdas.take(states, axis=0)), states, rng)
        out = np.empty((len(states), self.lambdas.shape[1]), np.int64)
        for d, rates in enumerate(self.lambdas.T[:, :, None]):
            logs = np.arange(size) * np.log(np.maximum(rates, 5e-324)) - rates
            out[:, d] = discrete.draw(
                np.exp(logs - columns.log_factorials()[:size, 0]), states, rng
            )
        return self._zeroed(out, states, rng)

    def mean(self) -> Array:
        return self.lambdas * (1 - self.zero_mass)

    def cdf(self, values: Array) -> Array:
        from scipy.special import gammaincc

        counts = np.floor(values[:, None])
        below = columns.count_cdf(counts, gammaincc(np.maximum(counts, 0) + 1, self.lambdas))
        return self._cdf_with_mass(values, below)


class _PoissonLikelihoods(LinearLikelihoods):
    def __init__(self, lambdas: Array, data: Dataset, with_gaps: bool) -> None:
        self.terms = np.empty((len(lambdas), 2, data.n_columns))
        find_count_terms(lambdas, 1.0, self.terms)
        super().__init__(self.terms, data, with_gaps)
        self.lambdas, self.linear = lambdas, data.high < columns.LINEAR_COUNTS
        self.cost += 0 if self.linear else 1.5 * lambdas.size

    def fill(self, values: Array, features: Array) -> None:
        if self.linear:
            _fill(values, columns.log_factorials(), features)
        else:
            np.fmax(values, 0, out=features[:, : values.shape[1]])

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        if self.linear:
            super().log_density(window, observed, out)
            return
        for begin, end in window.slices(self.cost, 0, len(out)):
            _densities_of_large_counts(
                observed.values[begin:end], self.lambdas, self.terms, out[begin:end]
            )


@kernel
def _maximize(features: Array, prior: Array, old: Array, new: Array) -> None:
    for k in range(len(old)):
        for d in range(old.shape[1]):
            events = load(features, k, 0, d) + load(prior, 0, k, d)
            rows = load(features, k, 1, d) + load(prior, 1, k, d)
            has_weight = load(features, k, 1, d) > 0 and rows > LEAST_WEIGHT
            rate = events / rows if has_weight else load(old, k, d)
            # A prior with events but no rows would send a state that is dying out to infinity.
            store(new, minimum(rate, COUNT_LIMIT), k, d)


@inline
def _log_zero_after(zeros: float, sums: tuple[float, float, float, bool]) -> float:
    events, rows, old, fits_rate = sums
    return -events / (rows + zeros) if fits_rate and rows + zeros > LEAST_WEIGHT else -old


@kernel
def _add_own_zeros(
    outcomes: Array,
    prior: Array,
    lambdas: Array,
    fits_rates: bool,
    fits_mass: bool,
    features: Array,
    mass: Array,
) -> None:
    """Add to the rows of `features` the zeros that the new `mass` leaves to the rates."""
    for k in range(len(mass)):
        for d in range(mass.shape[1]):
            events, rows = features[k, 0, d] + prior[0, k, d], features[k, 1, d] + prior[1, k, d]
            sums = (events, rows, lambdas[k, d], fits_rates)
            zeros = outcomes[k, 0, d]
            others = outcomes[k, 1, d]
            own, mass[k, d] = explain_zeros(
                _log_zero_after, sums, -lambdas[k, d], zeros, others, mass[k, d], fits_mass
            )
            features[k, 1, d] += own


@kernel
def _fill(values: Array, log_factorials: Array, features: Array) -> None:
    for t in range(len(values)):
        put_counts(values, t, splat(0.0), log_factorials, features)


@kernel
def _densities_of_large_counts(values: Array, lambdas: Array, terms: Array, out: Array) -> None:
    for t in range(len(out)):
        for k in range(len(lambdas)):
            store(out, splat(0.0), t, k)
        add_poisson_densities(values, t, 1.0, lambdas, terms, out)
