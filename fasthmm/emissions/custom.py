"""The base class for families that users write in plain NumPy."""

from collections.abc import Set
from typing import Any, ClassVar, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.emission import Emission
from fasthmm._model.kept_rows import KeptRows
from fasthmm._model.part import Domain, Parameter
from fasthmm._typing import Array, Values

_WEIGHT = "weight of each state"  # A statistic beside the family's own.
_STEP_EFFECT = 1e-5  # On the log-density, at which a central difference is most accurate.


class CustomEmission(Emission):
    """The base class for a family of your own, in plain NumPy.

    Subclass it as a dataclass whose parameters default to None. A parameter is an array with one
    entry for each state along its first axis. Write `initial`, `log_density`, `statistics` and
    `estimate`; and `in_support`, `sample`, `mean` and `cdf` as needed. `X` is a block of float64
    rows in no particular order, none of them wholly missing. Several threads call the methods at
    once, so they must not change the family.

    Attributes
    ----------
    domains : dict
        Each parameter's name and domain: "real", "angle", "positive", "non-negative",
        "probability", "simplex" or "covariance".
    handles_gaps : bool, default False
        A promise that the methods marginalise NaN. Without it, partly missing rows are refused.
    discrete : bool, default False
        Whether observations are whole numbers, which quantiles and pseudo-residuals need to know.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from fasthmm.emissions import CustomEmission
    >>> @dataclass(eq=False)
    ... class Exponential(CustomEmission):
    ...     rates: np.ndarray | None = None
    ...     domains = {"rates": "positive"}
    ...     def initial(self, X):
    ...         return {"rates": 1 / X.mean(axis=0)}
    ...     def log_density(self, X):
    ...         return (np.log(self.rates) - self.rates * X[:, None]).sum(axis=2)
    ...     def statistics(self, X, weights):
    ...         return {"rows": weights.sum(axis=0), "time": weights.T @ X}
    ...     def estimate(self, sums):
    ...         return {"rates": sums["rows"][:, None] / sums["time"]}
    >>> model = fasthmm.HMM(2, Exponential()).fit([0.1, 0.3, 4, 6], states=[0, 0, 1, 1])
    >>> model.emission_.rates.ravel()
    array([5. , 0.2])
    """

    domains: ClassVar[dict[str, Domain]] = {}
    handles_gaps = False
    closed_form = False
    takes_labels = True
    _sums_gradient = _keeps_rows = False

    def initial(self, X: Array) -> dict[str, Any]:
        """The parameters of one state that roughly fits all of `X`, without the state axis.

        Parameters
        ----------
        X : ndarray of shape (n, D)
            Rows of the data.

        Returns
        -------
        dict
            A value for each name in `domains`.

        Examples
        --------
        For exponential waiting times:

        >>> def initial(self, X):
        ...     return {"rates": 1 / X.mean(axis=0)}
        """
        raise NotImplementedError(f"{type(self).__name__} needs initial(X), or starting values")

    def log_density(self, X: Array) -> Array:
        """log p(row | state) for each row and state: finite, or -inf.

        Parameters
        ----------
        X : ndarray of shape (n, D)
            Rows of the data.

        Returns
        -------
        ndarray of shape (n, K)

        Examples
        --------
        For exponential waiting times:

        >>> def log_density(self, X):
        ...     return (np.log(self.rates) - self.rates * X[:, None]).sum(axis=2)
        """
        raise NotImplementedError(f"{type(self).__name__} needs log_density(X)")

    def statistics(self, X: Array, weights: Array) -> dict[str, Array]:
        """Named sums over the rows under the weights. Those of all blocks are added.

        Parameters
        ----------
        X : ndarray of shape (n, D)
            Rows of the data.
        weights : ndarray of shape (n, K)
            The weight of each row in each state.

        Returns
        -------
        dict
            Finite arrays, whose shapes do not depend on n.

        Examples
        --------
        For exponential waiting times:

        >>> def statistics(self, X, weights):
        ...     return {"rows": weights.sum(axis=0), "time": weights.T @ X}
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs statistics(X, weights) to be fitted"
        )

    def estimate(self, sums: dict[str, Array]) -> dict[str, Array]:
        """The parameters that the sums make likeliest. States without weight are then ignored.

        Parameters
        ----------
        sums : dict
            What `statistics` returns, added over all blocks.

        Returns
        -------
        dict
            An array for each name in `domains`.

        Examples
        --------
        For exponential waiting times:

        >>> def estimate(self, sums):
        ...     return {"rates": sums["rows"][:, None] / sums["time"]}
        """
        raise NotImplementedError(f"{type(self).__name__} needs estimate(sums) to be fitted")

    def in_support(self, X: Array) -> Array:
        """Which values are valid, as Booleans. By default all are.

        Parameters
        ----------
        X : ndarray of shape (n, D)
            Rows of the data.

        Returns
        -------
        ndarray of shape (n, D)

        Examples
        --------
        For exponential waiting times:

        >>> def in_support(self, X):
        ...     return X > 0
        """
        return np.ones(X.shape, bool)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        raise ValueError(f"{type(self).__name__} needs sample(states, rng) to draw observations")

    def mean(self) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has no mean()")

    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(Parameter(name, "e", domain) for name, domain in self.domains.items())

    def ends_in_columns(self, value: Values) -> None:
        return None  # Nothing declares what the axes mean.

    def ends_in_matrices(self, value: Values) -> bool:
        return False

    def n_columns(self) -> int | None:
        # The last axis of the first parameter, unless that has none but the states'.
        first: Any = next(iter(self.values().values()), None)
        return np.shape(first)[-1] if np.ndim(first) > 1 else None

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        name = type(self).__name__
        data.require(
            lambda X: self.in_support(X.astype(np.float64)), f"values that {name} supports"
        )
        if data.has_missing and not self.handles_gaps and data.n_columns > 1:
            what = f"rows that are complete or wholly missing ({name} does not handle gaps)"
            data.require(lambda X: np.broadcast_to((X == X).all(axis=1)[:, None], X.shape), what)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        X = data.values[(data.values == data.values).any(axis=1)].astype(np.float64)
        if not len(X):
            raise ValueError(f"{type(self).__name__} cannot start from rows that are all missing")
        one = self._complete(self.initial(X), "initial")
        values = {name: np.repeat([value], n_states, axis=0) for name, value in one.items()}
        return self._accepted(values, n_states, "initial")

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return (_GradientLikelihoods if self._sums_gradient else _CustomLikelihoods)(self, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        own, seen = sums["own"].arrays.copy(), sums["own"].arrays.get(_WEIGHT, np.zeros(1)) > 0
        if not seen.any() or not free & self.domains.keys():
            return self
        del own[_WEIGHT]
        with np.errstate(divide="ignore", invalid="ignore"):  # In the states without weight.
            estimates = self._complete(self.estimate(own), "estimate")
        values = self.values()
        for name in values.keys() & free:
            what = f"{name} from {type(self).__name__}.estimate"
            checks.require_shape(estimates[name], what, values[name].shape, f"that of {name}")
            values[name] = np.where(seen, estimates[name].T, values[name].T).T
        return self._accepted(values, len(seen), "estimate")

    def for_gradient(self) -> Self:
        return self.replace(_sums_gradient=True)

    def keeping_rows(self, keep: bool) -> Self:
        new = self.replace(_keeps_rows=True)
        if not keep:
            del new._keeps_rows
        return new

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        """After `for_gradient`, only at the E-step's parameters; after `keeping_rows`, at any."""
        if "rows" in sums:
            blocks, sums = sums["rows"].blocks, _gradient_sums(self)
            for X, weights in blocks:
                _add_gradient(self, X, weights, sums)
        if "q" not in sums:
            raise ValueError(
                f"partial_fit cannot fix or tie the parameters of {type(self).__name__}: for a "
                "CustomEmission that takes every row, not just sums"
            )
        return float(sums["q"][0]), {name: sums[f"gradient of {name}"] for name in self.domains}

    def _complete(self, values: Any, method: str) -> dict[str, Array]:
        if not isinstance(values, dict) or values.keys() != self.domains.keys():
            raise ValueError(
                f"{type(self).__name__}.{method} must return a dict of {list(self.domains)}, "
                f"but returned {list(values) if isinstance(values, dict) else type(values)}"
            )
        return {name: checks.as_floats(value, name) for name, value in values.items()}

    def _accepted(self, values: dict[str, Array], n_states: int, method: str) -> Self:
        try:
            return self.with_values(values).checked(n_states)
        except ValueError as error:
            raise ValueError(f"from {type(self).__name__}.{method}: {error}") from None


class _Sums:
    """Named arrays that appear with the first block, since only the family knows their shapes."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays

    def __iadd__(self, other: Self) -> Self:
        for name, array in other.arrays.items():
            if (mine := self.arrays.get(name)) is not None and mine.shape != array.shape:
                raise ValueError(
                    f"the statistic {name!r} must be a sum over rows, but has shape "
                    f"{mine.shape} for one block and {array.shape} for another"
                )
            self.arrays[name] = array if mine is None else mine + array
        return self

    def __imul__(self, weight: float) -> Self:
        self.arrays = {name: array * weight for name, array in self.arrays.items()}
        return self


class _CustomLikelihoods(Likelihoods):
    def __init__(self, family: CustomEmission, data: Dataset) -> None:
        self.family, self.data, self.name = family, data, type(family).__name__
        self.n_statistics = sum(value.size for value in family.values().values())
        # Broadcasting is apt to make a temporary of all the parameters for each row.
        self.width, self.cost = data.n_columns + self.n_statistics, 20.0 + 3 * self.n_statistics

    def read(self, window: Window) -> tuple[Array, Array]:
        """The window's rows, and which `[step, lane]` they are, as those that are not missing."""
        X = self.data.values[window.rows()].astype(np.float64, copy=False)
        seen = (X == X).any(axis=2) if self.data.has_missing else np.ones(X.shape[:2], bool)
        return X, seen

    def log_density(self, window: Window, observed: tuple[Array, Array], out: Array) -> None:
        X, seen = observed
        out[:] = 0
        if not seen.any():
            return
        what = f"the result of {self.name}.log_density"
        densities = checks.as_floats(self.family.log_density(X[seen]), what)
        checks.require_shape(densities, what, (int(seen.sum()), out.shape[1]), "(rows, states)")
        if not densities.max() < np.inf:
            row, state = np.argwhere(~(densities < np.inf))[0]
            raise ValueError(
                f"{what} must be finite or -inf, but is {densities[row, state]} "
                f"in state {state} for the row {X[seen][row].tolist()}"
            )
        out.transpose(0, 2, 1)[seen] = densities

    def new_statistics(self) -> Statistics:
        return {"own": _Sums({})} | ({"rows": KeptRows()} if self.family._keeps_rows else {})

    def accumulate(
        self, window: Window, observed: tuple[Array, Array], weights: Array, sums: Statistics
    ) -> None:
        steps = slice(window.begin, window.end)
        X, seen = observed[0][steps], observed[1][steps]
        own = seen & (np.arange(len(X))[:, None] < np.diff(window.cuts))
        if not own.any():
            return
        self.add_rows(X[own], weights[steps].transpose(0, 2, 1)[own], sums)

    def add_rows(self, X: Array, weights: Array, sums: Statistics) -> None:
        arrays = {_WEIGHT: weights.sum(axis=0)}
        for name, value in self.family.statistics(X, weights).items():
            what = f"{name!r} from {self.name}.statistics"
            arrays[name] = checks.as_floats(value, what).copy()
            checks.require_between(arrays[name], what, "finite")
        sums["own"] += _Sums(arrays)
        if "rows" in sums:
            sums["rows"].blocks.append((X, weights))


class _GradientLikelihoods(_CustomLikelihoods):
    """It sums the weighted log-density and its gradient, in place of the family's statistics."""

    def new_statistics(self) -> Statistics:
        return _gradient_sums(self.family)

    def add_rows(self, X: Array, weights: Array, sums: Statistics) -> None:
        _add_gradient(self.family, X, weights, sums)


def _gradient_sums(family: CustomEmission) -> Statistics:
    shapes = {f"gradient of {name}": each.shape for name, each in family.values().items()}
    return {name: np.zeros(shape) for name, shape in (shapes | {"q": (1,)}).items()}


def _add_gradient(family: CustomEmission, X: Array, weights: Array, sums: Statistics) -> None:
    def log_density(**changes: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(weights > 0, family.replace(**changes).log_density(X), 0.0)

    middle, total = log_density(), np.maximum(weights.sum(axis=0), 1e-300)
    sums["q"] += (weights * middle).sum()
    for name, value in family.values().items():
        domain = family.domains[name]
        room = _room(value, domain)
        # A state's density depends on its own entries alone, so all states move at once.
        for index in np.ndindex(value.shape[1:]):
            entry, direction = (slice(None), *index), np.zeros(value.shape)
            direction[entry] = 1
            if domain == "covariance":
                direction = (direction + direction.swapaxes(-1, -2)) / 2
            step = _STEP_EFFECT * np.where(value[entry] == 0, 1, abs(value[entry]))
            for _ in range(8):  # The parameter's scale is unknown, so the step is tuned.
                step = np.minimum(step, 1e-3 * room[entry])
                shift = (direction.T * step).T
                up, down = (log_density(**{name: value + each}) for each in (shift, -shift))
                effect = (weights * (abs(up - middle) + abs(down - middle))).sum(axis=0) / total
                slope = (weights * (up - down)).sum(axis=0) / np.maximum(2 * step, 1e-300)
                factor = _STEP_EFFECT / np.fmax(np.fmin(effect, 1e-2), 1e-8)
                is_stuck = (step == 1e-3 * room[entry]) | ~weights.any(axis=0)
                if ((factor > 0.1) & ((factor < 10) | is_stuck)).all():
                    break
                step = step * factor
            sums[f"gradient of {name}"][entry] += slope


def _room(value: Array, domain: Domain) -> Array:
    """How far each entry can move either way within its domain."""
    if domain == "covariance":
        return np.broadcast_to(np.linalg.eigvalsh(value)[..., :1, None], value.shape)
    if domain in ("real", "angle"):
        return np.full(value.shape, np.inf)
    return np.minimum(value, 1 - value) if domain in ("probability", "simplex") else value
