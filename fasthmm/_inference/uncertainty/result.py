"""What `uncertainty` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.blending import with_entries
from fasthmm._fit.coordinates import eigen, product, row_numbers
from fasthmm._inference.uncertainty.information import INVOLVED, Information, lengths
from fasthmm._model.model import Model
from fasthmm._typing import Array, ArrayLike

if TYPE_CHECKING:
    import pandas as pd

_STEP = 1e-4  # Of a difference, in standard errors.
_MOST_ROWS, _MOST_NAMED = 200, 8
_LARGEST_LOG = 300.0


class Estimate(NamedTuple):
    """A function of a model, with its uncertainty. Each field has the function's shape.

    Attributes
    ----------
    estimate : float or ndarray
        The function of the fitted model.
    standard_error : float or ndarray
        NaN where the data does not determine one.
    lower, upper : float or ndarray
        The ends of the confidence interval.

    Examples
    --------
    >>> import fasthmm
    >>> X = [3, 5, 4, 2, 6, 4, 3, 5]
    >>> result = fasthmm.PoissonHMM(1).fit(X).uncertainty(X).of(lambda m: 7 * m.lambdas_[0, 0])
    >>> round(result.estimate), round(result.standard_error, 2)
    (28, 4.95)
    """

    estimate: Any
    standard_error: Any
    lower: Any
    upper: Any


class View(NamedTuple):
    """How an estimator shows a model."""

    estimator: Callable[[Model], Any]
    # For a parameter whose attribute is not as it is stored: each element's entry, or -1 for zero.
    places: Mapping[str, Array]
    last_axes: Callable[[], Mapping[str, Any]]  # The names along the parameters' last axes.


class Uncertainty:
    """The standard errors and confidence intervals of a fitted model. Print it for a table.

    The dicts go by parameter, without the underscore, and their arrays have its shape.

    Attributes
    ----------
    method : str
        How the errors were found.
    estimates : dict of ndarray
        The model's parameters.
    standard_errors : dict of ndarray
        0 for what is fixed, and NaN for what is on the boundary or not identified. All the free
        parameters have NaN if the model is not at a maximum.
    on_boundary : dict of ndarray
        True where an estimate lies on the edge of its domain or on a floor, and was held there.
    unidentified : dict of ndarray
        True where other values explain the data equally well.
    at_maximum : bool
        Whether the model is within half a standard error of a maximum for this data.
    problems : list of str
        What is amiss, in words. `uncertainty` warns of each.

    Examples
    --------
    >>> import fasthmm
    >>> X = [3, 5, 4, 2, 6, 4, 3, 5]
    >>> fasthmm.PoissonHMM(1).fit(X).uncertainty(X).standard_errors["lambdas"].round(3)
    array([[0.707]])
    """

    def __init__(
        self,
        method: str,
        information: Information,
        root: Array,
        replicates: Array | None,
        view: View,
    ) -> None:
        self.method, self._view, self._root, self._replicates = method, view, root, replicates
        self._coordinates = coordinates = information.coordinates
        self._model, self._held = information.model, ~information.free
        self._axes, self._flat = information.axes, information.flat
        self._estimated = np.bincount(coordinates.moved, minlength=coordinates.layout.size) > 0
        self._boundary = self._estimated & ~information.moving
        self.at_maximum = not information.off.any()
        self._unidentified = information.unidentified & self.at_maximum
        if replicates is None:
            self._factor = coordinates.changes(root)
        else:
            turns = np.round((replicates - coordinates.origin) / (2 * np.pi))
            replicates -= 2 * np.pi * turns * (coordinates.domains == "angle")
            self._factor = (replicates - replicates.mean(axis=0)).T / (len(replicates) - 1) ** 0.5
        self._unknown = self._boundary | self._unidentified
        self._unknown |= self._estimated & (not self.at_maximum)
        self._errors = np.where(self._unknown, np.nan, lengths(self._factor) * self._estimated)
        self.estimates = self._by_name(coordinates.origin)
        self.standard_errors = self._by_name(self._errors)
        self.on_boundary = self._by_name(self._boundary)
        self.unidentified = self._by_name(self._unidentified)
        self.problems = []
        if not self.at_maximum:
            self.problems.append(
                "the model is not at a maximum of the likelihood of this data, so it has no "
                f"standard errors. It gains from a change in {self._listed(information.off)}. "
                "Pass the data that was fitted, or fit with a larger n_iter or a smaller tol"
            )
        if self._unidentified.any():
            self.problems.append(
                f"the data does not identify {self._listed(self._unidentified)}, which therefore "
                "have no standard errors. Use fewer states or covariates, or fix or tie parameters"
            )

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Array, Array]]:
        """Compute a confidence interval for each parameter, which stays within its domain.

        They are Wald intervals, on the log scale for what is positive and on the logit scale for
        probabilities. The bootstrap's are percentiles of its replicates.

        Parameters
        ----------
        level : float
            The share of data sets for which an interval is to cover the true value.

        Returns
        -------
        dict of tuple of ndarray
            The lower and the upper ends, by parameter. They are NaN where the error is.

        Examples
        --------
        >>> import fasthmm
        >>> X = [3, 5, 4, 2, 6, 4, 3, 5]
        >>> lower, upper = fasthmm.PoissonHMM(1).fit(X).uncertainty(X).intervals()["lambdas"]
        >>> lower.round(2), upper.round(2)
        (array([[2.83]]), array([[5.66]]))
        """
        lower, upper = map(self._by_name, self._ends(level))
        return {name: (lower[name], upper[name]) for name in lower}

    @cached_property
    def names(self) -> list[str]:
        """The names of the rows of `covariance` and of the table, such as "means[0, speed]"."""
        return [self._name(entry) for entry in self._rows.tolist()]

    @cached_property
    def covariance(self) -> Array:
        """The covariance of the estimates in `names`. Ties and sums to one make it singular."""
        rows = self._rows
        checks.require_room(len(rows) ** 2, "the covariance", "Use `of` for what you need of it.")
        factor = np.where(self._unknown[rows, None], np.nan, self._factor[rows])
        return product(factor, factor.T)

    def of(self, function: Callable[[Any], ArrayLike], level: float = 0.95) -> Estimate:
        """Find the uncertainty of any smooth function of the model.

        The error is the delta method's. The interval ends at the function's values for the two
        models that are most extreme in it, so it holds only values that the function can take.
        The bootstrap applies the function to each replicate instead.

        Parameters
        ----------
        function : callable
            It takes a fitted estimator, and returns a number or an array.
        level : float
            The confidence level of the interval.

        Returns
        -------
        Estimate
            The estimate, its standard error, and the ends of its interval.

        Examples
        --------
        >>> import fasthmm
        >>> X = [3, 5, 4, 2, 6, 4, 3, 5]
        >>> errors = fasthmm.PoissonHMM(1).fit(X).uncertainty(X)
        >>> wait = errors.of(lambda model: 1 / model.lambdas_[0, 0])
        >>> round(wait.lower, 3), round(wait.upper, 3)
        (0.177, 0.354)
        """
        coordinates, quantile = self._coordinates, _normal_quantile(level)

        def at(vector: Array) -> Array:
            model = coordinates.layout.read(vector.copy(), self._model)
            return checks.as_floats(function(self._view.estimator(model)), "the function's result")

        def slopes(directions: Array) -> Array:
            columns = []
            for change in coordinates.changes(directions).T:
                moves = change != 0
                reach = (coordinates.room[moves] / abs(change[moves])).min(initial=1.0)
                step = _STEP * min(1.0, 100 * reach)
                up, down = (at(coordinates.origin + each * change) for each in (step, -step))
                columns.append((up - down).ravel() / (2 * step))
            return np.reshape(columns, (len(columns), estimate.size)).T

        estimate = at(coordinates.origin)
        by_root = slopes(self._root)
        errors = lengths(by_root)
        unknown = np.full(estimate.size, not self.at_maximum)
        if self._flat.size:
            unknown |= lengths(slopes(self._flat)) > INVOLVED * lengths(slopes(self._axes))
        if self._held.any() and not errors.all():  # It may depend on the boundary alone.
            unknown |= (errors == 0) & (at(self._off_boundary()) != estimate).ravel()
        ends = np.tile(estimate.ravel(), (2, 1))
        if self._replicates is not None:
            drawn = np.array([at(row).ravel() for row in self._replicates])
            errors, ends = drawn.std(axis=0, ddof=1), _percentiles(drawn, level)
        else:
            for i in np.flatnonzero(~unknown & (errors > 0)):
                change = coordinates.change(product(self._root, by_root[i] / errors[i]))
                found = [at(self._bent(each * change)).flat[i] for each in (-quantile, quantile)]
                ends[:, i] = np.min([*found, ends[0, i]]), np.max([*found, ends[1, i]])
        fields = estimate.ravel(), *np.where(unknown, np.nan, [errors, *ends])
        shaped = (each.reshape(estimate.shape) for each in fields)
        return Estimate(*(each if each.ndim else float(each) for each in shaped))

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """Make a pandas table with a row for each of `names`.

        Parameters
        ----------
        level : float
            The confidence level of the intervals.

        Returns
        -------
        DataFrame
            Its columns are "estimate", "standard error", "lower", "upper" and "note".

        Examples
        --------
        >>> import fasthmm
        >>> X = [3, 5, 4, 2, 6, 4, 3, 5]
        >>> fasthmm.PoissonHMM(1).fit(X).uncertainty(X).to_frame()["estimate"].to_dict()
        {'lambdas[0, 0]': 4.0}
        """
        import pandas as pd

        return pd.DataFrame(self._columns(level), pd.Index(self.names, name="parameter"))

    def __repr__(self) -> str:
        *numbers, notes = (column[:_MOST_ROWS] for column in self._columns(0.95).values())
        names = [self._name(entry) for entry in self._rows[:_MOST_ROWS].tolist()]
        names = [name if name.isprintable() else repr(name) for name in names]
        width = max(map(len, ["parameter", *names]))
        lines = [
            f"Standard errors and 95% intervals, by the method {self.method!r}",
            f"{'parameter':{width}}     estimate   std. error        lower        upper",
        ]
        for name, note, *row in zip(names, notes, *numbers, strict=True):
            cells = " ".join(f"{each:12.6g}" if each == each else " " * 12 for each in row)
            lines.append(f"{name:{width}} {cells}  {note}".rstrip())
        if len(self._rows) > _MOST_ROWS:
            lines.append(f"... and {len(self._rows) - _MOST_ROWS:,} more, which to_frame() has")
        return "\n".join(lines + [f"{text[0].upper()}{text[1:]}." for text in self.problems])

    def _columns(self, level: float) -> dict[str, Array]:
        lower, upper = self._ends(level)
        notes = np.select([self._boundary, self._unidentified], ["boundary", "not identified"], "")
        columns = {"estimate": self._coordinates.origin, "standard error": self._errors}
        columns |= {"lower": lower, "upper": upper, "note": notes}
        return {title: column[self._rows] for title, column in columns.items()}

    @cached_property
    def _sides(self) -> Array:
        """For each entry of a covariance, its column less its row; and 0 for all others."""
        layout, values = self._coordinates.layout, self._model.values()
        sides = np.zeros(layout.size, np.int64)
        for name, _, domain, _ in layout.parameters:
            if domain == "covariance":
                at = np.arange(values[name].shape[-1])
                sides[layout.places[name]].reshape(values[name].shape)[...] = at - at[:, None]
        return sides

    @cached_property
    def _rows(self) -> Array:
        return np.flatnonzero(self._estimated & (self._sides >= 0))

    def _ends(self, level: float) -> Array:
        origin, domains = self._coordinates.origin, self._coordinates.domains
        widths = np.array([[-1.0], [1.0]]) * _normal_quantile(level) * self._errors
        if self._replicates is not None:
            ends = _percentiles(self._replicates, level)
        else:
            is_share = (domains == "simplex") | (domains == "probability")
            is_real = (domains == "real") | (domains == "angle") | (self._sides != 0)
            ends = np.where(is_real, origin + widths, _on_log_scale(origin, widths))
            totals = self._totals()
            ends = np.where(
                is_share, totals * _on_logit_scale(origin / totals, widths / totals), ends
            )
        ends = np.where(domains == "angle", ends.clip(origin - np.pi, origin + np.pi), ends)
        return np.where(self._unknown, np.nan, np.where(self._estimated, ends, origin))

    def _totals(self) -> Array:
        """For each entry of a distribution, what its estimated entries share; and 1 for others."""
        layout, values = self._coordinates.layout, self._model.values()
        totals, shares = np.ones(layout.size), self._coordinates.origin * self._estimated
        for name, _, domain, _ in layout.parameters:
            if domain == "simplex":
                place, rows = layout.places[name], row_numbers(values[name])
                totals[place] = np.bincount(rows, shares[place])[rows]
        return np.where(totals > 0, totals, 1.0)

    def _bent(self, change: Array) -> Array:
        """The entries after a move that begins as `change`, and bends to stay in the domains."""
        layout, values = self._coordinates.layout, self._model.values()
        vector = self._coordinates.origin.copy()
        for name, _, domain, _ in layout.parameters:
            old, step = vector[layout.places[name]], change[layout.places[name]]
            if domain in ("real", "angle"):
                new = old + step
            elif domain == "probability":
                new = _on_logit_scale(old, step)
            elif domain == "covariance":
                new = _on_matrix_log_scale(values[name], step.reshape(values[name].shape)).ravel()
            else:
                new = _on_log_scale(old, step)
            if domain == "simplex":
                rows, moves = row_numbers(values[name]), step != 0
                before, after = (np.bincount(rows, each * moves)[rows] for each in (old, new))
                new *= np.divide(before, after, out=np.ones(len(new)), where=moves & (after > 0))
            old[:] = np.where(step != 0, new, old)
        return vector

    def _off_boundary(self) -> Array:
        """The entries, with those on the boundary moved a little way inwards."""
        coordinates = self._coordinates
        leads, domains = (
            coordinates.origin[coordinates.leads],
            coordinates.domains[coordinates.leads],
        )
        steps = np.where(domains == "covariance", coordinates.room[coordinates.leads], leads + 1e-3)
        steps = np.where((domains == "probability") & (leads > 0.5), -1.0, steps)
        return coordinates.origin + coordinates.change(1e-5 * steps * self._held)

    def _by_name(self, vector: Array) -> dict[str, Array]:
        held = self._model.transitions.held_entries()
        arrays, unused = {}, [name for name, mask in held.items() if mask.all()]
        for name, value in self._model.values().items():
            own = vector[self._coordinates.layout.places[name]].copy()
            if name in self._view.places:
                arrays[name] = np.append(own, np.zeros(1, own.dtype))[self._view.places[name]]
            elif name not in unused:
                is_sparse = checks.is_sparse(value)
                arrays[name] = with_entries(value, own) if is_sparse else own.reshape(value.shape)
        return arrays

    @cached_property
    def _indices(self) -> dict[str, tuple[Any, ...]]:
        """By parameter, each entry's position or label along each axis."""
        indices, labels, values = {}, self._view.last_axes(), self._model.values()
        for name, _, domain, axes in self._model.parameters():
            value = values[name]
            if checks.is_sparse(value):
                index = list(value.tocoo().coords)
            else:
                index = list(np.indices(value.shape).reshape(value.ndim, -1))
            for axis in range(value.ndim)[-2 if domain == "covariance" else -1 :]:
                if axis not in axes and len(labels.get(name, ())) == value.shape[axis]:
                    index[axis] = np.fromiter(labels[name], object)[index[axis]]
            indices[name] = tuple(index)
        return indices

    def _name(self, entry: int) -> str:
        places = self._coordinates.layout.places
        name = next(name for name, place in places.items() if entry < place.stop)
        index = (str(axis[entry - places[name].start]) for axis in self._indices[name])
        return f"{name}[{', '.join(index)}]"

    def _listed(self, mask: Array) -> str:
        chosen = np.flatnonzero(mask & (self._sides >= 0)).tolist()
        return checks.listed(chosen, _MOST_NAMED, self._name)


Estimate.__module__ = Uncertainty.__module__ = "fasthmm"


def _normal_quantile(level: float) -> float:
    if not 0 < checks.read_number(level, "level") < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}")
    return -NormalDist().inv_cdf((1 - level) / 2)


def _percentiles(rows: Array, level: float) -> Array:
    return np.quantile(rows, [(1 - level) / 2, (1 + level) / 2], axis=0)


def _on_log_scale(values: Array, changes: Array) -> Array:
    with np.errstate(over="ignore"):
        logs = changes / np.where(values > 0, values, np.inf)
        return values * np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))


def _on_logit_scale(values: Array, changes: Array) -> Array:
    rest = 1 - values
    with np.errstate(all="ignore"):
        weights = _on_log_scale(values, changes / np.where(rest > 0, rest, np.inf))
        return weights / (weights + rest)


def _on_matrix_log_scale(matrices: Array, changes: Array) -> Array:
    """L exp(L⁻¹ Δ L⁻ᵀ) Lᵀ, for Σ = L Lᵀ."""
    factors = np.linalg.cholesky(matrices)
    whitened = np.linalg.solve(factors, np.linalg.solve(factors, changes).swapaxes(-1, -2))
    logs, axes = eigen(whitened)
    roots = np.einsum("...ij,...jk,...k->...ik", factors, axes, np.exp(logs.clip(-10, 10) / 2))
    return np.einsum("...ik,...jk->...ij", roots, roots)
