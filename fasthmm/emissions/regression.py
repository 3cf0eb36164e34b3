"""A family whose mean follows covariates."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, Schema, checks
from fasthmm._data.covariates import Covariates, Key, read_keys
from fasthmm._data.named_columns import Names, own_order
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter
from fasthmm._typing import Array, Values
from fasthmm.emissions._keys import remembered
from fasthmm.emissions._regression import linked_families, normal
from fasthmm.emissions._regression.design import Design
from fasthmm.emissions._regression.response import Response, local_slopes, residuals_of_one_state
from fasthmm.emissions.bernoulli import Bernoulli
from fasthmm.emissions.gamma import Gamma
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.negative_binomial import NegativeBinomial
from fasthmm.emissions.poisson import Poisson
from fasthmm.emissions.student import StudentT

_COEFFICIENTS = Parameter("coefficients", "a", "real")
_RESPONSES: dict[type, Response] = {
    Gaussian: normal.Normal(),
    StudentT: normal.Student(),
    Poisson: linked_families.PoissonResponse(),
    NegativeBinomial: linked_families.NegativeBinomialResponse(),
    Gamma: linked_families.GammaResponse(),
    Bernoulli: linked_families.BernoulliResponse(),
}
_PRIORS_ON_MEANS = "means_weight", "lambdas_prior", "lambdas_weight"


def _of_family(name: str) -> Any:
    """An attribute that stands for one of the family's."""

    def assign(self: "Regression", value: Any) -> None:
        getattr(self.family, name)
        self.family = self.family.replace(**{name: value})

    return property(lambda self: getattr(self.family, name), assign, doc=f"The family's `{name}`.")


@dataclass(eq=False)
class Regression(Emission):
    """A family whose mean follows covariates, with coefficients of its own in each state.

    In state k, column d has link(mean) = `coefficients[k, d]` @ [1, *covariates] + offset. The
    link is the identity for `Gaussian` and `StudentT`, the log for `Poisson`, `NegativeBinomial`
    and `Gamma`, and the logit for `Bernoulli`. The family's other parameters keep their names. The
    `sds` of a `Gamma` are those at a mean of 1, and grow in proportion to the mean.

    Parameters
    ----------
    family : Emission
        One of those six, without its mean.
    on : sequence of str or int
        The columns of `covariates` that the mean follows, by name or position.
    offset : str or int, optional
        A column that is added with a coefficient of 1, such as the log of an exposure.
    coefficients : array-like of shape (K, D, 1 + C) or (K, 1 + C), optional
        The intercepts and then the slopes, with the letter a.
    terms : sequence of str, optional
        What the slopes are called. A fit sets it.
    rank : int, optional
        How many of the covariates are neither constant nor collinear. A fit sets it.

    Examples
    --------
    >>> from fasthmm.emissions import Gaussian, Regression
    >>> dose, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> X = np.where(np.arange(1000) // 50 % 2, 2, -1) * dose + noise / 4
    >>> model = fasthmm.HMM(2, Regression(Gaussian(), on=[0]), random_state=0)
    >>> model = model.fit(X, covariates=dose)
    >>> np.sort(model.emission_.coefficients[:, 0, 1]).round(1)
    array([-1.,  2.])
    """

    family: Gaussian | StudentT | Poisson | NegativeBinomial | Gamma | Bernoulli
    on: Sequence[str | int] = ()
    offset: str | int | None = None
    coefficients: Values = None
    _: KW_ONLY
    terms: Sequence[str] | None = None
    rank: int | None = None

    is_recordable = True
    _centres: Array = field(init=False, repr=False)  # The means of the fit's covariates.
    _is_rough: bool = field(default=False, init=False, repr=False)

    covars, dispersions, dofs = map(_of_family, ("covars", "dispersions", "dofs"))
    sds, zero_mass = map(_of_family, ("sds", "zero_mass"))

    @property
    def _response(self) -> Response:
        if (response := _RESPONSES.get(type(self.family))) is None:
            names = ", ".join(f"{kind.__name__}()" for kind in _RESPONSES)
            is_family = isinstance(self.family, Emission)
            found = f"{type(self.family).__name__}()" if is_family else repr(self.family)
            advice = ". Pass the lags as covariates" if is_family and self.family.n_lags else ""
            raise ValueError(f"Regression takes one of {names}, but has {found}{advice}")
        return response

    @property
    def closed_form(self) -> bool:  # type: ignore[override]
        return self._response.closed_form

    @property
    def discrete(self) -> bool:  # type: ignore[override]
        return self.family.discrete

    @property
    def takes_labels(self) -> bool:  # type: ignore[override]
        return self.family.takes_labels

    @property
    def _jumps_at_zero(self) -> bool:
        """Whether a family of continuous values has a mass at zero."""
        return "zero_mass" in self.family.values() and not self.discrete

    # Parameters and settings.

    def parameters(self) -> tuple[Parameter, ...]:
        name = self._response.name
        return _COEFFICIENTS, *(each for each in self.family.parameters() if each.name != name)

    def values(self) -> dict[str, Any]:
        name, values = self._response.name, {"coefficients": self.coefficients}
        values |= self.family.values()
        del values[name]
        return values

    def with_values(self, values: Mapping[str, Any]) -> Self:
        name = self._response.name
        family = self.family.with_values({key: x for key, x in values.items() if key != name})
        return self.replace(
            family=family, coefficients=values.get("coefficients", self.coefficients)
        )

    def _keys(self) -> tuple[Key, ...]:
        return read_keys(self.on, "on")

    def _offset_keys(self) -> tuple[Key, ...]:
        return () if self.offset is None else read_keys([self.offset], "offset")

    def covariate_keys(self) -> tuple[Key, ...]:
        return self._keys() + self._offset_keys()

    def contents(self) -> list[Any]:
        if type(self.family) not in _RESPONSES or not isinstance(self.on, list | tuple):
            return super().contents()
        own = self.offset, self.coefficients, self.terms, self.rank
        return [type(self), *own, *self.on, *self.family.contents()]

    def checked(self, n_states: int) -> Self:
        name, kind = self._response.name, type(self.family).__name__
        if not self.covariate_keys():
            raise ValueError(f"Regression needs covariates: name them in `on`, or use {kind} alone")
        if getattr(self.family, name) is not None:
            raise ValueError(f"within Regression, {kind} takes no {name}: set the coefficients")
        for prior in _PRIORS_ON_MEANS:
            if np.any(getattr(self.family, prior, 0)):
                raise ValueError(f"within Regression, {kind} has no {name} for {prior} to act on")
        family, coefficients = self.family.checked(n_states), self.coefficients
        if coefficients is not None:
            coefficients = _COEFFICIENTS.checked(coefficients, n_states)
            coefficients = coefficients[:, None] if coefficients.ndim == 2 else coefficients
            size = family.n_columns() or coefficients.shape[min(coefficients.ndim - 1, 1)]
            shape = (n_states, size, coefficients.shape[-1])
            meaning = "(n_components, n_features, 1 + n_covariates)"
            checks.require_shape(coefficients, "coefficients_", shape, meaning)
        rank = None if self.rank is None else checks.read_count(self.rank, "rank", 0)
        return self.replace(family=family, coefficients=coefficients, rank=rank)

    def n_columns(self) -> int | None:
        if self.coefficients is None:
            return self.family.n_columns()
        return np.shape(self.coefficients)[1] if np.ndim(self.coefficients) == 3 else 1

    def count_free(self, free: Set[str]) -> dict[str, int]:
        counts = super().count_free(free)
        if "coefficients" in counts and self.rank is not None:
            n_states, size, width = self.coefficients.shape
            counts["coefficients"] = n_states * size * min(width, 1 + self.rank)
        return counts

    def states_are_alike(self) -> bool:
        return self.family.states_are_alike()

    def ends_in_columns(self, value: Values) -> bool:
        return value is not self.coefficients

    def _match_frames(self, labels: dict[str, Names], schema: Schema) -> tuple[Self, Schema]:
        if own_order(labels.get("coefficients", ())):
            raise ValueError("coefficients go by position, with the intercept first: pass an array")
        return super()._match_frames(labels, schema)

    def _standard(self) -> Any:
        """The plain family where the linear predictor is 0."""
        response = self._response
        means = np.full(self.coefficients.shape[:2], response.standard)
        return self.family.replace(**{response.name: means})

    def _with_standard(self, family: Any, coefficients: Array) -> Self:
        family = family.replace(**{self._response.name: None})
        return self.replace(family=family, coefficients=coefficients, _is_rough=False)

    # Covariates.

    def _table(self, covariates: Covariates | None) -> tuple[Array, tuple[str, ...]]:
        """Its own columns with the offset last, and the names of the others."""
        if covariates is None:
            raise ValueError(
                f"covariates are required, for a Regression on {self.covariate_keys()}"
            )
        values, names = covariates.columns(self.covariate_keys())
        for key in self._offset_keys():
            if covariates.is_categorical(key):
                raise ValueError(f"the offset must be a column of numbers, but {key!r} has labels")
        return np.ascontiguousarray(values), names[: len(names) - len(self._offset_keys())]

    def _require_slopes(self, terms: tuple[str, ...]) -> None:
        if self.coefficients is not None and self.coefficients.shape[2] != 1 + len(terms):
            raise ValueError(
                f"coefficients_ must end in an intercept and a slope for each of {list(terms)}, "
                f"but has shape {self.coefficients.shape}"
            )

    def _design(self, data: Dataset) -> tuple[Design, tuple[str, ...]]:
        key = self._keys(), self.offset
        table, terms = remembered(data, ("design", key), lambda: self._table(data.covariates))
        self._require_slopes(terms)
        return Design(data, table, len(terms), key), terms

    def _means(self, covariates: Covariates | None, states: Array | None = None) -> Array:
        """`(n, K, D)`, or `(n, D)` along a path of states."""
        table, terms = self._table(covariates)
        self._require_slopes(terms)
        x, offset = table[:, : len(terms)], table[:, len(terms) :].sum(axis=1, keepdims=True)
        if states is None:
            predictors = np.einsum("kdc,tc->tkd", self.coefficients[:, :, 1:], x)
            return self._response.mean(predictors + self.coefficients[:, :, 0] + offset[:, None])
        predictors = self.coefficients[states, :, 0] + offset
        for slopes, column in zip(self.coefficients.T[1:], x.T, strict=True):
            predictors += slopes.T[states] * column[:, None]
        return self._response.mean(predictors)

    # Fitting.

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        self.family.check_data(data)
        self._response.check_data(self.family, data)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        design, terms = self._design(data)
        what = f"the sums of {n_states:,} states and {len(terms):,} covariates"
        checks.require_room(n_states * data.n_columns * design.n_products, what, "Use fewer.")
        family = self._response.prepare(self.family.prepare(n_states, data), design)
        centres, whitener, _ = design.basis
        return self.replace(family=family, terms=terms, rank=len(whitener), _centres=centres)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        response, design = self._response, self._design(data)[0]
        plain = self.family.initialize(n_states, data, rng)
        coefficients = np.zeros((n_states, data.n_columns, 1 + design.n_slopes))
        offset = design.table[:, design.n_slopes :].sum() / data.n_rows
        coefficients[:, :, 0] = response.link(getattr(plain, response.name)) - offset
        return self._with_standard(response.standardised(plain), coefficients)

    def for_start(self) -> Self:
        return self.replace(_is_rough=True)

    def starts_in_one_step(self) -> bool:
        return self.closed_form or len(self.parameters()) == 1

    def likelihoods(self, data: Dataset) -> Likelihoods:
        response = self._response
        find = response.rough_likelihoods if self._is_rough else response.likelihoods
        return find(self._standard(), self.coefficients, self._design(data)[0])

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        found = self._response.m_step(self._standard(), self.coefficients, sums, free)
        return self._with_standard(*found)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        value, gradient = self._response.q_function(self._standard(), self.coefficients, sums)
        return value, {name: gradient[name] for name in self.values()}

    def embed(self, data: Dataset) -> Array:
        """The residuals of one regression for all rows, and their slopes over nearby rows."""
        design = self._design(data)[0]
        values = self._response.rough_predictors(data.values.astype(np.float64))
        residuals = residuals_of_one_state(values, design, slice(None))
        zeros = [data.values == 0] if data.low == 0 and self._jumps_at_zero else []
        return np.hstack([residuals, local_slopes(residuals, design), *zeros])

    def continuous(self, data: Dataset) -> Array | None:
        return self.family.continuous(data)

    def collapsed(self) -> Array:
        return self._standard().collapsed()

    def floored(self, variances: Array, data: Dataset) -> Self:
        family = self.family.floored(variances, data)
        return self if family is self.family else self.replace(family=family)

    def typical_mean(self) -> Array:
        predictors = np.einsum("kdc,c->kd", self.coefficients, np.append(1.0, self._centres))
        return self._response.with_means(self._standard(), self._response.mean(predictors)).mean()

    # Simulation, forecasts and residuals.

    def at(self, covariates: Covariates | None) -> Emission:
        return self._response.with_means(self._standard(), self._means(covariates))

    def sample_at(
        self, states: Array, covariates: Covariates | None, rng: np.random.Generator
    ) -> Array:
        if not len(states):
            return np.empty((0, self.coefficients.shape[1]), np.int64 if self.discrete else float)
        return self._response.sample(self._standard(), states, self._means(covariates, states), rng)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        raise ValueError("a Regression depends on covariates: use the model's `sample`")

    def mean(self) -> Array:
        raise ValueError("a Regression's mean depends on covariates: use the model's `forecast`")

    def cdf(self, values: Array) -> Array:
        raise ValueError("a Regression depends on covariates: use the model's `pseudo_residuals`")

    def row_cdf(self, data: Dataset, weights: Array) -> Array:
        by_row, values = self.at(data.covariates), np.nan_to_num(data.values.astype(np.float64))
        if not (self.discrete or self._jumps_at_zero):
            return by_row.cdf(values)
        below = values - 1 if self.discrete else np.nextafter(values, -np.inf)
        return (by_row.cdf(values) + by_row.cdf(below)) / 2
