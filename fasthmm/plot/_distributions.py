"""Fitted distributions of observations and of dwell times, over what the data shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fasthmm._data import checks, read_dataset
from fasthmm._data.groups import takes_groups
from fasthmm._docstrings import shared_parameters
from fasthmm._inference.paths import segments
from fasthmm._model.emission import Emission
from fasthmm._typing import Array, Data
from fasthmm.plot._canvas import (
    AS_TEXT,
    MOST_NAMED,
    by_group,
    colours_of,
    legend,
    names_of,
    panels,
    typical_matrix,
)
from fasthmm.transitions import ContinuousTime, SemiMarkov

if TYPE_CHECKING:  # It would load scikit-learn.
    from fasthmm.base import BaseHMM

_GREY = "0.82"
_N_POINTS, _MOST_BARS = 400, 60
_REACH = 5  # Dwell times are drawn up to this many means, where under 1% of a geometric is left.
_LONGEST = 10**6  # Rows of a stay.


class _Panel(NamedTuple):
    """One column's histogram, and each state's density at some places."""

    edges: Array
    heights: Array
    places: Array
    curves: Array  # (places, K)
    is_discrete: bool
    note: str = ""


@shared_parameters
@takes_groups()
def densities(
    model: BaseHMM,
    X: Data,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    covariates: Data | None = None,
    column: str | int | None = None,
    bins: int = 40,
    labels: ArrayLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Draw each state's fitted density over a histogram of the data, in a panel for each column.

    A density is scaled by its state's expected share of the values, so their sum, which is dashed,
    should follow the histogram.

    Parameters
    ----------
    model : estimator
        A fitted model whose emissions depend on the state alone.
    X, lengths, groups, covariates
    column : str or int, optional
        The name or position of the one column to draw. By default all are drawn.
    bins : int
        The most bars of a histogram. Symbols have one each.
    labels
    ax : matplotlib.axes.Axes or a list of them, optional
        One for each panel. By default they are in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=100) + np.repeat([0, 5], 50)
    >>> ax = fasthmm.plot.densities(fasthmm.GaussianHMM(2, random_state=0).fit(X), X)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['state 0', 'state 1', 'total']
    """
    parts, bins = model._model(), checks.read_count(bins, "bins")
    names, data = names_of(model, labels), model._observe(parts, X, lengths, covariates).data
    titles: Sequence[Any] = data.schema.columns or getattr(parts.emission, "columns", None) or ()
    if not titles and (name := getattr(X, "name", None)) is not None and data.n_columns == 1:
        titles = [name]
    chosen = _chosen(column, titles, data.n_columns)
    posteriors, drawn = model.predict_proba(X, lengths, covariates=covariates), {}
    for family, own, _ in parts.emission.column_groups(data):
        for at in set(own).intersection(chosen):
            title = titles[at] if titles else f"column {at}"
            if family.n_lags or family.covariate_keys():
                raise ValueError(
                    f"a state has no one density of {title!r}, since it depends on earlier rows or "
                    "on covariates. Check the fit with plot.residuals"
                )
            is_seen = ~np.isnan(values := data.values[:, at].astype(np.float64))
            if not is_seen.any():
                raise ValueError(f"X has no values of {title!r}")
            panel = _histogram(family, own.index(at), len(own), values[is_seen], bins)
            drawn[at] = title, panel._replace(curves=panel.curves * posteriors[is_seen].mean(0))

    all_axes = panels(ax, len(drawn), "columns. Choose one with column=")
    for own_ax, (at, (title, panel)) in zip(all_axes, sorted(drawn.items()), strict=True):
        lines = _draw(own_ax, panel)
        own_ax.set_xlabel(f"{title}{panel.note}", **AS_TEXT)
        if 0 < len(symbols := data.schema.symbols.get(at, ())) <= MOST_NAMED:
            own_ax.set_xticks(range(len(symbols)), [str(each) for each in symbols], **AS_TEXT)
    legend(all_axes[-1], lines, [*names, "total"], None)
    return all_axes[0]


def _chosen(column: Any, titles: Sequence[Any], n_columns: int) -> Sequence[int]:
    if column is None:
        return range(n_columns)
    if column in titles:
        return [list(titles).index(column)]
    if column not in range(n_columns):
        known = list(titles) or f"0 to {n_columns - 1}"
        raise ValueError(f"column must be one of {known}, but is {column!r}")
    return [int(column)]


def _histogram(family: Emission, at: int, width: int, values: Array, bins: int) -> _Panel:
    """The densities are differences of the distribution function, which any family may have."""
    if (table := family.symbol_probabilities()) is not None:
        edges = np.arange(table.shape[1] + 1) - 0.5
        shares = np.histogram(values, edges)[0] / len(values)
        return _Panel(edges, shares, edges[1:] - 0.5, table.T, True)

    def cdf(points: Array) -> Array:
        return family.cdf(points[:, None].repeat(width, axis=1))[:, :, at]

    n_values, note = len(values), ""
    if family.discrete:
        edges = _whole_edges(values.min(), values.max(), bins)
        grid, below = edges, cdf(edges - 0.5)
    else:
        if family.circular:
            values, span = (values + np.pi) % (2 * np.pi) - np.pi, (-np.pi, np.pi)
        else:
            span = values.min(), values.max()
        has_mass = np.diff(cdf(np.array([-np.finfo(float).tiny, 0.0])), axis=0).any()
        if has_mass and not values.all():  # A mass at zero has no density.
            note, values = f" (without {np.mean(values == 0):.1%} zeros)", values[values != 0]
        edges = np.histogram_bin_edges(values, bins, span)
        grid = np.linspace(edges[0], edges[-1], _N_POINTS + 1)
        below = cdf(grid)
    heights = np.histogram(values, edges)[0] / (n_values * np.diff(edges))
    curves = np.diff(below, axis=0) / np.diff(grid)[:, None]
    return _Panel(edges, heights, (grid[1:] + grid[:-1]) / 2, curves, family.discrete, note)


def _whole_edges(low: float, high: float, most: int) -> Array:
    """Bars that each hold equally many whole numbers."""
    width = np.ceil((high - low + 1) / most)
    return low - 0.5 + width * np.arange(np.ceil((high - low + 1) / width) + 1)


def _draw(ax: Axes, panel: _Panel) -> list[Any]:
    ax.stairs(panel.heights, panel.edges, fill=True, color=_GREY)
    style: dict[str, Any] = {"marker": "o", "ms": 3, "lw": 1} if panel.is_discrete else {}
    total = panel.curves.sum(axis=1)
    lines = [
        ax.plot(panel.places, curve, color=colour, **style)[0]
        for curve, colour in zip(panel.curves.T, colours_of(panel.curves.shape[1]), strict=True)
    ]
    lines += ax.plot(panel.places, total, "k--", lw=1)
    # A density may be unbounded at an end of its support.
    tallest = panel.heights.max() or total.max() or 1.0
    ax.set_ylim(0, 1.05 * np.clip(total.max(), tallest, 1.5 * tallest))
    ax.set_ylabel("probability" if panel.is_discrete else "density")
    if panel.is_discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return lines


@shared_parameters
def dwell_times(
    model: BaseHMM,
    path: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Draw the fitted distribution of the length of a stay, in a panel for each state.

    It is geometric for a Markov chain, exponential in continuous time, and that of the durations
    for a semi-Markov model. Covariates are held at their means in the fit, or at the baseline.

    Parameters
    ----------
    model : estimator
        A fitted model.
    path : array-like of shape (T,), optional
        States, as from `predict`, whose stays are drawn as a histogram. The first and last stay of
        each sequence are left out, since they may have been cut short.
    lengths, groups, labels
    ax : matplotlib.axes.Axes or a list of them, optional
        One for each panel. By default they are in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=100) + np.tile([0] * 5 + [9] * 5, 10)
    >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
    >>> fasthmm.plot.dwell_times(model, model.predict(X)).get_xlabel()
    'rows in a stay'
    """
    part, names = model._model().transitions, names_of(model, labels)
    unit, is_continuous = "rows", isinstance(part, ContinuousTime)
    if isinstance(part, ContinuousTime):
        if path is not None:
            raise ValueError(
                "in continuous time a path does not show when the jumps happened: pass no path"
            )
        leaving, unit = part.rates.sum(axis=1), "days" if part.dated else str(part.time)
    elif isinstance(part, SemiMarkov):
        leaving = 1 / part.mean_durations()
    elif (matrix := typical_matrix(model, part)) is None:
        raise ValueError("the dwell times depend on covariates, whose means only a fit records")
    else:
        leaving = 1 - checks.read_transmat(matrix, "transmat_", len(names)).diagonal()
    if path is not None:
        lengths, _, path, *_ = by_group(groups, lengths, None, path, None)
    stays = _stays(path, lengths, len(names))
    held = ", at the covariates' means" if part.log_odds() is not None else ""
    held = ", at the baseline" if is_continuous and part.refers_to_covariates() else held

    all_axes = panels(ax, len(names), "states")
    for state, (own, colour) in enumerate(zip(all_axes, colours_of(len(names)), strict=True)):
        rate, seen = leaving[state], stays[state]
        own.set_title(names[state], **AS_TEXT)
        if rate <= 0:
            own.text(0.5, 0.5, "never left", ha="center", transform=own.transAxes)
            own.set(xticks=[], yticks=[])
            continue
        own.set_xlabel(f"{unit} in a stay{held}", **AS_TEXT)
        if is_continuous:
            times = np.linspace(0, _REACH / rate, _N_POINTS)
            own.plot(times, rate * np.exp(-rate * times), color=colour)
        else:
            longest = max(min(np.ceil(_REACH / rate), _LONGEST), seen.max(initial=1))
            edges = _whole_edges(1, longest, _MOST_BARS)
            ends, width = (edges - 0.5).astype(np.int64), edges[1] - edges[0]
            if isinstance(part, SemiMarkov):
                chances = part.duration_probabilities(int(ends[-1]))[state]
                chances = np.add.reduceat(chances, ends[:-1])
            else:
                chances = -np.diff((1 - rate) ** ends)
            if len(seen):
                shares = np.histogram(seen, edges)[0] / len(seen)
                own.stairs(shares / width, edges, fill=True, color=_GREY)
            own.plot(edges[1:] - width / 2, chances / width, "o-", ms=3, lw=1, color=colour)
            own.xaxis.set_major_locator(MaxNLocator(integer=True))
        own.set(ylim=(0, None), ylabel="density" if is_continuous else "probability")
    return all_axes[0]


def _stays(path: Any, lengths: Any, n_states: int) -> list[Array]:
    """For each state, the lengths of the stays that were seen from beginning to end."""
    if path is None:
        return [np.empty(0, np.int64)] * n_states
    visits = read_dataset(path, lengths, one_column=True, name="path")
    if visits.has_missing or visits.schema.symbols:
        raise ValueError("path must give the number of a state for every row")
    visits.require_counts(n_states)
    runs = segments(visits.values[:, 0].astype(np.int64), visits.lengths)
    is_whole = ~(np.isin(runs.start, visits.bounds) | np.isin(runs.end, visits.bounds))
    return [(runs.end - runs.start)[is_whole & (runs.state == k)] for k in range(n_states)]
