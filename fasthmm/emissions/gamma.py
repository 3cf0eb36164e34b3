"""Positive sizes, such as step lengths or rainfall, which may also be exactly zero."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._simd.special import digamma_gap
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns, sizes, spread

_PARAMETERS = (
    Parameter("means", "e", "positive"),
    Parameter("sds", "e", "positive"),
    Parameter("zero_mass", "e", "probability"),
)
_LARGEST_VALUE = 1e150


@dataclass(eq=False)
class Gamma(columns.ByColumn):
    """`means` and `sds` describe the positive values, whose shape is (mean / sd)².

    `zero_mass` is the chance of an exact zero: False for none, True to have it fitted, or its
    values by state and column.
    """

    means: Any = None
    sds: Any = None
    zero_mass: Any = False

    closed_form = False  # A very tight state gets its last digits from a second step.
    _cap: Array = field(init=False, repr=False)

    @property
    def has_zeros(self) -> bool:
        return self.zero_mass is not False and self.zero_mass is not np.False_

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[: 2 + self.has_zeros]

    def values(self) -> dict[str, Any]:
        to_fit = self.zero_mass is True or self.zero_mass is np.True_
        return super().values() | ({"zero_mass": None} if to_fit else {})

    def checked(self, n_states: int) -> Self:
        return super(Gamma, self.with_values(self.values())).checked(n_states)

    def shapes(self) -> Array:
        """The `(K, D)` shape parameters, (mean / sd)²."""
        with np.errstate(over="ignore"):
            return np.minimum(np.maximum((self.means / self.sds) ** 2, 1e-300), 1e300)

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if data.low < 0 and self.has_zeros:
            data.require(lambda x: x >= 0, "numbers from 0 up")
        if data.low <= 0 and not self.has_zeros:
            data.require(lambda x: x > 0, "positive numbers (zeros need zero_mass=True)")

    def prepare(self, n_states: int, data: Dataset) -> Self:
        if data.high > _LARGEST_VALUE:
            data.require(lambda x: x <= _LARGEST_VALUE, "numbers of size 1e150 at most")
        values = spread.sample_rows(data.values)
        values[values == 0] = np.nan
        logs = np.log(np.maximum(values / np.fmax.reduce(values), 5e-324))
        return super().prepare(n_states, data).replace(_cap=spread.precision_cap(logs))

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        positive = data.values > 0
        count = positive.sum(axis=0)
        total = np.where(positive, data.values, 0).astype(np.float64).sum(axis=0)
        means = columns.ratio(total, count, 1.0)
        squares = (np.where(positive, data.values / means - 1, 0) ** 2).sum(axis=0)
        sds = means * np.sqrt(np.maximum(columns.ratio(squares, count, 1.0), 1 / self._cap))
        zero_mass = ((data.values == 0).sum(axis=0) + 0.5) / ((data.values >= 0).sum(axis=0) + 1)
        values = {"means": means, "sds": sds, "zero_mass": zero_mass}
        return self.with_values({name: np.tile(row, (n_states, 1)) for name, row in values.items()})

    def likelihoods(self, data: Dataset) -> Likelihoods:
        zero_mass = self.zero_mass if self.has_zeros else None
        return sizes.GammaLikelihoods(self.means, self.shapes(), zero_mass, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        positive = sizes.spread_of(sums["features"])
        positive += sums["spread"]
        seen, fitted = positive.count > columns.LEAST_WEIGHT, self.values()
        if "means" in free:
            fitted["means"] = np.where(seen, positive.mean, self.means)
        if "sds" in free:
            gaps = columns.ratio(positive.about(fitted["means"]), positive.count, 1.0)
            _solve_shapes(gaps, self._cap, shapes := np.empty(gaps.shape))
            fitted["sds"] = np.where(seen, fitted["means"] / np.sqrt(shapes), self.sds)
        if "zero_mass" in free and self.has_zeros:
            zeros = sums["features"][:, sizes.ZERO]
            fitted["zero_mass"] = columns.share(zeros, positive.count, self.zero_mass)
        return self.with_values(fitted)

    def embed(self, data: Dataset) -> Array:
        """Logarithms, with zeros at half the least positive value."""
        values = data.values.astype(np.float64)
        least = np.fmin.reduce(np.where(values > 0, values, np.nan))
        return np.log(np.where(values == 0, np.maximum(least / 2, 5e-324), values))

    def continuous(self, data: Dataset) -> Array:
        return np.log(np.where(data.values > 0, data.values, np.nan), dtype=np.float64)

    def collapsed(self) -> Array:
        return spread.at_cap(self.shapes(), self._cap)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        shapes = self.shapes()
        draws = rng.standard_gamma(shapes.take(states, axis=0))
        draws *= (self.means / shapes).take(states, axis=0)
        np.maximum(draws, 5e-324, out=draws)  # A small shape underflows to zero.
        if self.has_zeros:
            draws[rng.random(draws.shape) < self.zero_mass.take(states, axis=0)] = 0
        return draws

    def mean(self) -> Array:
        return self.means * (1 - self.zero_mass)

    def cdf(self, values: Array) -> Array:
        from scipy.special import gammainc

        shapes, values = self.shapes(), values[:, None]
        positive = gammainc(shapes, np.maximum(values, 0) / self.means * shapes)
        return np.where(values < 0, 0.0, self.zero_mass + (1 - self.zero_mass) * positive)


@kernel
def _solve_shapes(gaps: Array, cap: Array, shapes: Array) -> None:
    """Solve log a - ψ(a) = gap. That is nearly 1 / a, so scaling by the miss converges."""
    for k in range(len(gaps)):
        for d in range(gaps.shape[1]):
            gap = min(max(gaps[k, d], 0.25 / cap[d]), 1e100)
            shape = 0.5 / gap
            for _ in range(40):
                miss = digamma_gap(shape) / gap
                shape *= miss
                if math.fabs(miss - 1) < 1e-14:
                    break
            shapes[k, d] = min(shape, cap[d])
