"""What an emission family provides. docs/adding-a-family.md shows how to write one.

A fit calls `checked`, `read`, `check_data` and `prepare`, then `initialize` if a parameter is
unset, and then `likelihoods` and `m_step` in turn. `emissions._univariate` derives all of those
from a few formulas in NumPy.
"""

from collections.abc import Set
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset, Schema, named_columns, read_dataset
from fasthmm._data.covariates import Covariates
from fasthmm._data.named_columns import Names
from fasthmm._data.reading import as_rows
from fasthmm._data.symbols import preview
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter, Part
from fasthmm._typing import Array, Values

_PLAIN = frozenset({np.ndarray, type(None)})


class ColumnGroup(NamedTuple):
    """Columns that are independent of all others given the state, and their family."""

    family: "Emission"
    columns: list[int]
    key: Any = None  # What the user calls the group, if it is one of several.


class Emission(Part):
    """The base class of all families: a distribution of observations for each state.

    A family is a dataclass of its parameters and settings. NaN in the data is marginalised out. To
    write one of your own, subclass `CustomEmission`.

    Examples
    --------
    >>> from fasthmm.emissions import Emission, Poisson
    >>> isinstance(Poisson(), Emission)
    True
    """

    discrete = False  # Whether observations are whole numbers.
    takes_labels = False  # Whether strings and categories may stand for those numbers.
    reads_own_symbols = False  # Whether `read` pools or skips some of them.
    n_lags = 0  # Rows at the start of each sequence that are conditioned on, not modelled.
    n_state_lags = 0  # Earlier states on which a row depends. With any, see `of_histories`.
    circular = False  # Whether observations are angles.
    n_values_averaged = 0  # How many evenly spaced values `prepare` takes default priors from.
    # A stream takes a single row past the input layer and `Likelihoods.read`, if these allow.
    unbounded = False  # Whether `check_data` accepts all finite rows of the right width.
    reads_plain_rows = False  # Whether its `Likelihoods.read` only gathers the values.

    # Required of every family.

    def parameters(self) -> tuple[Parameter, ...]:
        """The declaration: each parameter's name, letter and domain."""
        raise NotImplementedError

    def n_columns(self) -> int | None:
        """The width of the data, if the parameters that are set imply one.

        Returns
        -------
        int or None

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> Poisson([[1, 2], [3, 4]]).checked(2).n_columns(), Poisson().n_columns()
        (2, None)
        """
        raise NotImplementedError

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        """A copy with every parameter set, so that each state roughly fits all of a sample."""
        raise NotImplementedError

    def likelihoods(self, data: Dataset) -> Likelihoods:
        """The log-densities of `data`, and the sums that `m_step` needs."""
        raise NotImplementedError

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        """The M-step for the parameters named in `free`. A state without weight stays as it is."""
        raise NotImplementedError

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        """What `m_step` maximises, and its gradient, as `Part.q_function` lays down."""
        raise NotImplementedError

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Draw one sequence of observations along a path of states.

        Parameters
        ----------
        states : int64 ndarray of shape (T,)
            The state at each step.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray of shape (T, D)

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> Poisson([0, 50]).checked(2).sample(np.array([0, 1, 0]), np.random.default_rng(0)).T > 0
        array([[False,  True, False]])
        """
        raise NotImplementedError

    def mean(self) -> Array:
        """The expected observation of each state.

        Returns
        -------
        ndarray of shape (K, D)

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> Poisson([1, 5]).checked(2).mean().T
        array([[1., 5.]])
        """
        raise NotImplementedError

    def cdf(self, values: Array) -> Array:
        """The distribution function of each column in each state, P(column ≤ value | state).

        Parameters
        ----------
        values : ndarray of shape (n, D)
            Any real numbers.

        Returns
        -------
        ndarray of shape (n, K, D)

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> Poisson([1, 5]).checked(2).cdf(np.array([[2.0]])).ravel().round(2)
        array([0.92, 0.12])
        """
        raise ValueError(f"{type(self).__name__} emissions have no distribution function")

    # Optional, as is all that follows: the support, priors and floors, and other ways to read data.

    def check_data(self, data: Dataset) -> None:
        """Refuse data of the wrong width or outside the support. Parameters may be unset."""
        expected = self.n_columns()
        if expected is not None and expected != data.n_columns:
            raise ValueError(f"X has {data.n_columns} columns, but the model has {expected}")
        for position, labels in () if self.takes_labels else data.schema.symbols.items():
            column = data.origin.columns[position] if data.origin.columns else position
            raise ValueError(
                f"{data.origin.name} must hold numbers, but column {column!r} has the labels "
                f"{preview(labels)}. Convert it, or give it a Categorical within Independent"
            )

    def prepare(self, n_states: int, data: Dataset) -> Self:
        """A copy that is ready to be fitted: priors checked, floors and sizes taken from `data`.

        `data` may be huge, so only a bounded part of it is read, and none of it is kept.
        """
        return self

    def read(self, X: Any, lengths: Any, schema: Schema | None, n_jobs: int | None = 1) -> Dataset:
        """Read the user's data. Without a `schema` its columns and symbols are learned."""
        X = as_rows(X, self.n_columns()) if isinstance(X, list | tuple) else X
        return read_dataset(X, lengths, schema=schema, n_jobs=n_jobs)

    def for_gradient(self) -> Self:
        """A copy whose E-step also sums what `q_function` needs and `m_step` does not."""
        return self

    def keeping_rows(self, keep: bool) -> Self:
        """A copy whose statistics serve `q_function` at any parameters, even if that takes rows."""
        return self

    def sample_like(self, data: Dataset, states: Array, rng: np.random.Generator) -> Array:
        """`sample`, with whatever the family takes as given in each row of `data`."""
        return self.sample_at(states, data.covariates, rng)

    # For the search. A family with a density needs `continuous` and `collapsed`.

    def embed(self, data: Dataset) -> Array:
        """A sample as `(T, features)` floats in which states form clusters; NaN where missing."""
        return data.values.astype(np.float64)

    def for_start(self) -> Self:
        """A copy whose first M-step may lose likelihood, but gets near from any parameters."""
        return self

    def starts_in_one_step(self) -> bool:
        """Whether that step is all that a start needs."""
        return self.closed_form

    def typical_mean(self) -> Array:
        """`mean`, at the means of a fit's covariates if it has any. It orders the states."""
        return self.mean()

    def continuous(self, data: Dataset) -> Array | None:
        """The values on which a state could collapse, on the scale on which it has a spread.

        Those with a probability of their own are NaN. None if the likelihood is bounded.
        """
        return None

    def collapsed(self) -> Array:
        """For a family with `continuous` values: which `(K, columns)` only a floor holds up."""
        raise NotImplementedError

    def floored(self, variances: Array, data: Dataset) -> Self:
        """A copy whose variances stay above `variances`, by column; itself if it cannot do that."""
        return self

    def unimodal(self) -> "Emission":
        """Itself, or for a mixture the family whose states are all its components."""
        return self

    def with_components(self, components: "Emission", sizes: Array) -> "Emission":
        """The reverse of `unimodal`, with mixture weights in proportion to `sizes`."""
        return components

    # For forecasts and residuals, where `mean` and `cdf` do not say all.

    def n_named_symbols(self) -> int | None:
        """How many symbols can have labels: 0 until that is known, and None if it emits none."""
        return None

    def symbol_probabilities(self) -> Array | None:
        """p(symbol | state) as `(K, symbols)`, if observations are symbols without an order."""
        return None

    def mixture_mean(self, weights: Array) -> Array:
        """The `(n, columns)` expected observations, if the states have `(n, K)` probabilities."""
        return np.einsum("...k,...kd->...d", weights, self.mean())

    def row_cdf(self, data: Dataset, weights: Array) -> Array:
        """`cdf` of each row given those before it, at the middle of any jump: `(T, K, columns)`.

        `weights` are the predicted state probabilities, which tell where to cut a circle. The
        result at a missing value has no meaning.
        """
        return self._mid_cdf(np.nan_to_num(data.values.astype(np.float64), copy=False))

    def _mid_cdf(self, values: Array) -> Array:
        if self.discrete and len(distinct := np.unique(values)) < len(values):  # Counts repeat.
            table = self._mid_cdf(distinct[:, None].repeat(values.shape[1], axis=1))
            return np.take_along_axis(table, distinct.searchsorted(values)[:, None], axis=0)
        shares = self.cdf(values)
        # Families of continuous values can have a mass at zero, and nowhere else.
        rows = slice(None) if self.discrete else np.flatnonzero((values == 0).any(axis=1))
        if len(own := values[rows]):
            below = own - 1 if self.discrete else np.nextafter(own, -np.inf)
            shares[rows] = 0.5 * (shares[rows] + self.cdf(below))
        return shares

    def z_scores(self, values: Array, rows: Array) -> Array | None:
        """Φ⁻¹ of `row_cdf` at `values[rows]`, if a closed form gives it exactly in the tails."""
        return None

    # For families with `covariate_keys`. Those of a `Dataset` are its `covariates`.

    def at(self, covariates: Covariates | None) -> "Emission":
        """A family for `mean`, `cdf` and `z_scores` alone, whose parameters may be `(n, K, D)`."""
        return self

    def sample_at(
        self, states: Array, covariates: Covariates | None, rng: np.random.Generator
    ) -> Array:
        """`sample`, with a row of covariates for each state."""
        return self.sample(states, rng)

    # For families with lags.

    @property
    def n_stateless(self) -> int:
        """The rows at the start of a sequence before its chain begins."""
        return 0 if self.n_state_lags else self.n_lags

    def of_histories(self) -> "Emission":
        """With `n_state_lags`: the family that has a state for each of `history.list_histories`.

        `m_step` takes its sums. This family's own `likelihoods` only serve to start a fit.
        """
        raise NotImplementedError

    def count_informative(self, data: Dataset) -> Array:
        """Counts of the rows that a fit can learn from, which add up over parts of the data."""
        return np.zeros(0, np.int64)

    def require_informative(self, counts: Array, n_states: int) -> None:
        """Refuse a fit if `counts` shows that gaps have left too little. Only lags can do that."""

    def check_streamed(self, data: Dataset) -> None:
        """Refuse a stream's new rows if their densities need more than `n_lags` earlier ones."""

    def given(self, history: Array) -> "Emission":
        """The family of the row that follows `history`.

        Parameters
        ----------
        history : ndarray of shape (n_lags, D)
            The latest rows, the oldest first. A family without lags ignores them.

        Returns
        -------
        Emission
            A family without lags.

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> Poisson([1, 5]).checked(2).given(np.empty((0, 1))).mean().T
        array([[1., 5.]])
        """
        return self.with_values(deepcopy(self.values()))

    def simulate(self, states: Array, history: Array, rng: np.random.Generator) -> Array:
        """Draw a continuation of `history` along each of several paths of states.

        Parameters
        ----------
        states : int64 ndarray of shape (n_paths, n_steps)
            The paths.
        history : ndarray of shape (n_lags, D)
            The latest rows, the oldest first. A family without lags ignores them.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        ndarray of shape (n_paths, n_steps, D)

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> paths, rng = np.array([[0, 1, 1], [1, 1, 0]]), np.random.default_rng(0)
        >>> Poisson([1, 5]).checked(2).simulate(paths, np.empty((0, 1)), rng).shape
        (2, 3, 1)
        """
        rows = self.sample(states.ravel(), rng)
        return rows.reshape(*states.shape, rows.shape[1])

    # For families that hold others, or whose parameters do not run over the columns.

    def column_groups(self, data: Dataset | None = None) -> list[ColumnGroup]:
        """The factors of its density, with their columns in `data` or else in samples."""
        n_columns = (self.n_columns() or 0) if data is None else data.n_columns
        return [ColumnGroup(self, list(range(n_columns)))]

    def unwrapped(self) -> "Emission":
        """The family that owns the parameters, if this one only wraps another."""
        return self

    def ends_in_columns(self, value: Values) -> bool | None:
        """Whether a parameter's last axis runs over the data's columns; None if nothing says."""
        return True

    def ends_in_matrices(self, value: Values) -> bool:
        """Whether its last two axes do, as they do in any parameter whose domain is covariance."""
        return named_columns.n_axes(value) > 2

    def by_name(self, schema: Schema) -> tuple[Self, Schema]:
        """A copy with arrays in the order of `schema` for its frames, and the schema of its data.

        Where `schema` has no names, the first frame supplies them.
        """
        values = self.values()
        if _PLAIN.issuperset(map(type, values.values())):
            return self, schema
        labels = {name: own for name in values if (own := named_columns.labels_in(values[name]))}
        return self._match_frames(labels, schema) if labels else (self, schema)

    def _match_frames(self, labels: dict[str, Names], schema: Schema) -> tuple[Self, Schema]:
        """`by_name`, given the column names of the parameters that are frames."""
        values, columns, arrays = self.values(), schema.columns, {}
        for name, _, domain, _ in self.parameters():
            if name not in labels:
                continue
            value, own = values[name], labels[name]
            if (is_matched := self.ends_in_columns(value)) is None:  # Only the names can tell.
                is_matched = named_columns.are_same(own, columns or ())
            if is_matched:
                columns = columns or named_columns.own_order(own)
                is_square = domain == "covariance" or self.ends_in_matrices(value)
                order, whose = columns or range(len(own)), "the model's columns"
                arrays[name] = named_columns.ordered(value, order, name, whose, is_square)
        if not arrays:
            return self, schema
        found = schema if columns is schema.columns else Schema(columns, schema.symbols)
        return self.with_values(arrays), found

    # For the families that hmmlearn has, whose statistics a subclass's hooks may read and change.

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        """The sums as new arrays, under hmmlearn's names."""
        return {}

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        """`sums` as the `named_statistics` have them, after a hook has changed those."""
        return sums
