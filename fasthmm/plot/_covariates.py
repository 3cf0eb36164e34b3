"""Transition and stationary probabilities as functions of a covariate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from fasthmm._data.covariates import transition_inputs
from fasthmm._data.reading import read_layout
from fasthmm._data.symbols import read_values
from fasthmm._data.tables import Column
from fasthmm._docstrings import shared_parameters
from fasthmm._typing import Array, Data
from fasthmm.plot._canvas import AS_TEXT, colours_of, legend, names_of, panels, read_interval
from fasthmm.transitions import ContinuousTime
from fasthmm.transitions._exponential import GAP

if TYPE_CHECKING:  # They would load scikit-learn.
    from fasthmm._inference.uncertainty.result import Uncertainty
    from fasthmm.base import BaseHMM

_N_POINTS = 40


@shared_parameters
def along_covariate(
    model: BaseHMM,
    covariates: Data,
    column: str | int | None = None,
    *,
    kind: Literal["transitions", "stationary"] = "transitions",
    uncertainty: Uncertainty | None = None,
    level: float = 0.95,
    dt: float | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Draw transition or stationary probabilities over the range of one covariate.

    The other covariates are held at their means, or at their commonest level.

    Parameters
    ----------
    model : estimator
        A fitted model whose transitions depend on covariates.
    covariates : array-like of shape (T, C) or data frame
        The covariates, as they went to `fit`.
    column : str or int, optional
        The name or position of the covariate that varies. It is needed if there are several.
    kind : {"transitions", "stationary"}
        "transitions" has a panel for each state that is left, and "stationary" has one panel.
    uncertainty : Uncertainty, optional
        The result of `model.uncertainty`, which adds pointwise confidence bands.
    level : float
        The confidence level of the bands.
    dt : float, optional
        The time over which the transitions of a `ContinuousTime` model happen.
    labels
    ax : matplotlib.axes.Axes or a list of them, optional
        One for each panel. By default they are in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel.

    Examples
    --------
    >>> from fasthmm.emissions import Gaussian
    >>> noise, wind = np.random.default_rng(0).normal(size=(2, 100))
    >>> X = noise + np.tile([0] * 5 + [9] * 5, 10)
    >>> model = fasthmm.HMM(2, Gaussian(), random_state=0).fit(X, covariates=wind)
    >>> errors = model.uncertainty(X, covariates=wind)
    >>> fasthmm.plot.along_covariate(model, wind, uncertainty=errors).get_title()
    'from state 0'
    """
    if kind not in ("transitions", "stationary"):
        raise ValueError(f"kind must be 'transitions' or 'stationary', but is {kind!r}")
    parts, names = model._model(), names_of(model, labels)
    part, is_stationary = parts.transitions, kind == "stationary"
    if not (part.takes_unnamed or part.covariate_keys()):
        raise ValueError(f"these {type(part).__name__} transitions depend on no covariates")
    title, grid, rows = _grid(covariates, column, getattr(model, "covariate_names_", None))
    inputs: Any = transition_inputs(model._read_covariates(parts, rows, None))  # type: ignore[arg-type]
    if (inputs == inputs[0]).all():
        raise ValueError(f"the transitions do not vary with {title!r} in these covariates")
    if not is_stationary:
        dt = read_interval(dt, isinstance(part, ContinuousTime))
        if dt is not None:
            inputs[:, GAP] = dt
    elif dt is not None:
        raise ValueError("dt does not apply to stationary probabilities")

    def curves(estimator: BaseHMM) -> Array:
        """As `[point, panel, state]`."""
        if is_stationary:
            return estimator._long_run_shares(inputs)[:, None]
        return estimator._model().transitions.matrices(inputs)

    values = curves(model)
    band = None if uncertainty is None else uncertainty.of(curves, level)
    if band is not None and not np.allclose(band.estimate, values, atol=1e-6):
        raise ValueError("uncertainty belongs to another model, or to this one before a change")

    all_axes, has_levels = panels(ax, values.shape[1], "states"), grid.dtype == object
    for at, own in enumerate(all_axes):
        lines = []
        for state, colour in enumerate(colours_of(len(names))):
            offset = 0.3 * ((state + 0.5) / len(names) - 0.5)  # So that intervals do not overlap.
            places = np.arange(len(grid)) + offset if has_levels else grid
            lines += own.plot(places, values[:, at, state], "o" if has_levels else "-", c=colour)
            if band is not None:
                ends = band.lower[:, at, state], band.upper[:, at, state]
                if has_levels:
                    own.vlines(places, *ends, color=colour)
                else:
                    own.fill_between(places, *ends, color=colour, alpha=0.2, linewidth=0)
        if has_levels:
            own.set_xticks(range(len(grid)), [str(each) for each in grid], **AS_TEXT)
        own.set_xlabel(str(title), **AS_TEXT)
        own.set_ylim(-0.02, 1.02)
        if is_stationary:
            own.set_ylabel("stationary probability")
        else:
            own.set_ylabel("transition probability" + ("" if dt is None else f" over {dt:g}"))
            own.set_title(f"from {names[at]}", **AS_TEXT)
    legend(all_axes[-1], lines, names, None if is_stationary else "to")
    return all_axes[0]


def _grid(covariates: Any, column: Any, known: Any) -> tuple[Any, Array, list[Any]]:
    """The column's name, its values along the axis, and a row of all covariates for each."""
    table, _ = read_layout(covariates, False, "covariates")
    columns = table.columns()
    keys = list(table.names or (known if known and len(known) == len(columns) else ()))
    keys = keys or list(range(len(columns)))
    if column is None and len(keys) == 1:
        at = 0
    elif column in keys or column in range(len(keys)):
        at = keys.index(column) if column in keys else int(column)
    else:
        raise ValueError(f"column must be one of the covariates {keys}, but is {column!r}")
    typical, grids = zip(*map(_typical_and_range, columns), strict=True)
    if not len(grid := grids[at]):
        raise ValueError(f"the covariate {keys[at]!r} has no numbers or levels to draw along")
    rows: list[Any] = [[*typical[:at], value, *typical[at + 1 :]] for value in grid.tolist()]
    if table.names is not None:
        rows = [dict(zip(keys, row, strict=True)) for row in rows]
    name = keys[at] if isinstance(keys[at], str) else getattr(covariates, "name", None)
    return f"covariate {keys[at]}" if name is None else name, grid, rows


def _typical_and_range(raw: Column) -> tuple[Any, Array]:
    """Dates, such as the times of a chain, and columns without values are of no use here."""
    try:
        values, levels = read_values(raw, lambda *_: ValueError())
    except ValueError:
        return 0.0, np.empty(0)
    seen = values[np.isfinite(values) if levels is None else values >= 0]
    if not len(seen):
        return 0.0, np.empty(0)
    if levels is None:
        return float(seen.mean()), np.linspace(float(seen.min()), float(seen.max()), _N_POINTS)
    counts = np.bincount(seen)
    return levels[counts.argmax()], np.array([levels[at] for at in np.flatnonzero(counts)], object)
