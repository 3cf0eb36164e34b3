"""What a fit found, how it went, and how well it suits the data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, sparray, spmatrix
from scipy.special import ndtr, ndtri

from fasthmm._data import Dataset, checks, read_dataset
from fasthmm._docstrings import shared_parameters
from fasthmm._typing import Array, Data
from fasthmm.plot._canvas import (
    AS_TEXT,
    MOST_NAMED,
    Timeline,
    axes,
    by_group,
    legend,
    read_interval,
    state_names,
    typical_matrix,
)
from fasthmm.plot._series import WIDE, draw_line
from fasthmm.transitions import ContinuousTime

if TYPE_CHECKING:  # They would load scikit-learn.
    from fasthmm._tools.selection import Selection
    from fasthmm.base import BaseHMM

_MOST_WRITTEN, _MOST_CELLS = 10, 200  # States whose entries are written out, and drawn singly.
_TAIL, _BODY = 500, 1000  # Points of a quantile plot.


@shared_parameters
def transitions(
    model: BaseHMM | ArrayLike | sparray | spmatrix,
    *,
    dt: float | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a transition matrix as a heat map.

    For a semi-Markov model it is the matrix of the switches that end stays. Covariates are held at
    their means in the fit, or at the baseline. Of very many states, a cell shows the largest entry
    of a block.

    Parameters
    ----------
    model : estimator, or array-like or sparse matrix of shape (K, K)
        A model that has `transmat_` or runs in continuous time, or the matrix itself. Its
        `state_names_` are the default `labels`.
    dt : float, optional
        The time over which the transitions of a `ContinuousTime` model happen.
    labels, ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> ax = fasthmm.plot.transitions([[0.9, 0.1], [0.2, 0.8]], labels=["calm", "wild"])
    >>> [text.get_text() for text in ax.texts]
    ['0.900', '0.100', '0.200', '0.800']
    """
    given: Any = model
    part = given._transitions() if hasattr(model, "_transitions") else None
    dt, meaning = read_interval(dt, isinstance(part, ContinuousTime)), "probability"
    if isinstance(part, ContinuousTime) and dt is not None:
        given, meaning = part.matrix(dt), f"probability over {dt:g}"
    elif hasattr(model, "get_params"):
        if part is not None and part.has_durations:
            meaning = "probability when a stay ends"
        if (given := typical_matrix(model, part)) is None:
            raise ValueError("model has no transmat_: fit it, or pass a transition matrix")
    labels = getattr(model, "state_names_", None) if labels is None else labels
    n_states = max(np.shape(given), default=1)
    matrix = checks.read_transmat(given, "transmat_", n_states)
    names = state_names(labels, n_states)
    block = -(-n_states // _MOST_CELLS)
    cells = _block_maxima(matrix, block)

    ax, end = axes(ax, (5.0, 4.0)), len(cells) * block - 0.5
    image = ax.imshow(cells, "Blues", vmin=0, extent=(-0.5, end, end, -0.5), interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=meaning if block == 1 else f"largest {meaning}")
    ax.set(xlabel="to state", ylabel="from state")
    ax.set(xlim=(-0.5, n_states - 0.5), ylim=(n_states - 0.5, -0.5))
    if n_states <= MOST_NAMED:
        upright = n_states * max(map(len, names)) > 30
        ax.set_xticks(range(n_states), names, rotation=90 * upright, **AS_TEXT)
        ax.set_yticks(range(n_states), names, **AS_TEXT)
    if n_states <= _MOST_WRITTEN:
        digits, size = (3, "medium") if n_states <= 5 else (2, "x-small")
        for (source, target), value in np.ndenumerate(cells):
            ink = "white" if value > 0.55 * cells.max() else "black"
            text = f"{value:.{digits}f}" if value else "0"
            ax.text(target, source, text, color=ink, size=size, ha="center", va="center")
    return ax


def _block_maxima(matrix: Any, block: int) -> Array:
    firsts = np.arange(0, matrix.shape[0], block)
    if not checks.is_sparse(matrix):
        return np.maximum.reduceat(np.maximum.reduceat(matrix, firsts, axis=1), firsts)
    entries, cells = coo_array(matrix), np.zeros((len(firsts), len(firsts)))
    np.maximum.at(cells, (entries.row // block, entries.col // block), entries.data)
    return cells


@shared_parameters
def convergence(model: BaseHMM, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood, or the lower bound, before each iteration of the last fit.

    Parameters
    ----------
    model : estimator
        A fitted model.
    ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=100) + np.repeat([0, 5], 50)
    >>> ax = fasthmm.plot.convergence(fasthmm.GaussianHMM(2, random_state=0).fit(X))
    >>> ax.get_ylabel()
    'log-likelihood'
    """
    history = np.array(model.monitor_.history)
    if not len(history):
        raise ValueError("model has no iterations to show: call fit first")
    ax, is_variational = axes(ax), hasattr(model, "transmat_posterior_")
    ax.plot(history, marker="." if len(history) <= 100 else "")
    ax.set(xlabel="iterations done", ylabel="lower bound" if is_variational else "log-likelihood")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    return ax


@shared_parameters
def selection(result: Selection, *, ax: Axes | None = None) -> Axes:
    """Draw the criterion for each number of states, with a ring around the one chosen.

    Parameters
    ----------
    result : Selection
        What `select_n_components` returned.
    ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=100) + np.repeat([0, 5], 50)
    >>> model = fasthmm.GaussianHMM(random_state=0)
    >>> ax = fasthmm.plot.selection(fasthmm.select_n_components(model, X, candidates=[1, 2]))
    >>> ax.get_ylabel()
    'bic'
    """
    order = np.argsort(result.table["n_components"])
    counts, values = result.table["n_components"][order], result.table[result.criterion][order]
    ax, chosen = axes(ax), counts == result.model.n_components
    (line,) = ax.plot(counts, values, marker="o")
    ax.plot(counts[chosen], values[chosen], "o", ms=14, mfc="none", color=line.get_color())
    ax.set_xlabel("number of states")
    ax.set_ylabel(result.criterion, **AS_TEXT)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    return ax


@shared_parameters
def residuals(
    residuals: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    kind: Literal["quantiles", "time", "autocorrelation"] = "quantiles",
    max_lag: int = 30,
    columns: ArrayLike | None = None,
    index: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw pseudo-residuals against normal quantiles or time, or draw their autocorrelation.

    Under a good model they follow the diagonal, and 95% lie between the dashed lines.

    Parameters
    ----------
    residuals : array-like of shape (T, D)
        The result of `pseudo_residuals`.
    lengths, groups
    kind : {"quantiles", "time", "autocorrelation"}
        What to draw.
    max_lag : int
        The longest lag of the autocorrelation, which pairs no rows of different sequences.
    columns : array-like of shape (D,), optional
        A name for each column, such as the model's `feature_names_in_`. By default a frame's own.
    index, ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> ax = fasthmm.plot.residuals(np.random.default_rng(0).normal(size=100))
    >>> ax.get_xlabel()
    'normal quantile'
    """
    if kind not in (kinds := ("quantiles", "time", "autocorrelation")):
        raise ValueError(f"kind must be one of {kinds}, but is {kind!r}")
    lengths, residuals, _, index, ids = by_group(groups, lengths, residuals, None, index)
    data = read_dataset(residuals, lengths, name="residuals")
    names: Any = data.schema.columns or range(data.n_columns) if columns is None else columns
    if isinstance(names, str) or len(names) != data.n_columns:
        raise ValueError(f"columns must list {data.n_columns} names, but is {columns!r:.200}")
    if kind == "autocorrelation":
        n_lags = min(checks.read_count(max_lag, "max_lag"), int(data.lengths.max()) - 1)
        ax = axes(ax)
        lines = [_draw_autocorrelation(ax, data, at, n_lags) for at in range(data.n_columns)]
        ax.axhline(0, color="black", linewidth=0.8)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel("lag")
    elif kind == "time":
        timeline = Timeline(residuals, index, data.bounds)
        ax = axes(ax, WIDE)
        lines = [draw_line(ax, timeline, each, f"C{at}") for at, each in enumerate(data.values.T)]
        for level in ndtri([0.025, 0.975]):
            ax.axhline(level, color="black", linestyle="--", linewidth=0.8)
        timeline.mark(ax)
        timeline.name_sequences(ax, ids)
    else:
        ax = axes(ax)
        lines = [ax.plot(*_quantile_pairs(each), ".", ms=4)[0] for each in data.values.T]
        ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
        ax.set_xlabel("normal quantile")
    ax.set_ylabel("autocorrelation" if kind == "autocorrelation" else "pseudo-residual")
    if 1 < len(lines) <= 10:
        legend(ax, lines, list(names), "column")
    return ax


def _draw_autocorrelation(ax: Axes, data: Dataset, at: int, n_lags: int) -> Any:
    """With the limits that hold 95% of the estimates for white noise with the same gaps."""
    values = data.values[:, at].astype(np.float64)
    is_seen, lags = ~np.isnan(values), np.arange(1, n_lags + 1)
    count = max(np.count_nonzero(is_seen), 1)
    centred = np.where(is_seen, values - values[is_seen].sum() / count, 0)
    sequence = np.repeat(np.arange(data.n_sequences), data.lengths)
    sums, n_pairs = np.zeros((2, n_lags))
    for lag in lags:
        is_pair = (sequence[lag:] == sequence[:-lag]) & is_seen[lag:] & is_seen[:-lag]
        sums[lag - 1] = (centred[lag:] * centred[:-lag])[is_pair].sum()
        n_pairs[lag - 1] = np.count_nonzero(is_pair)
    heights, colour = sums / (np.square(centred).sum() or np.nan), f"C{at}"
    places = lags + 0.6 * ((at + 0.5) / data.n_columns - 0.5)
    (dots,) = ax.plot(places, heights, "o", ms=3, color=colour)
    ax.vlines(places, 0, heights, color=colour, linewidth=1)
    for level in ndtri([0.025, 0.975]):
        ax.plot(lags, level * np.sqrt(n_pairs) / count, "--", color=colour, linewidth=0.8)
    return dots


def _quantile_pairs(values: Array) -> tuple[Array, Array]:
    """Every point of the tails, where a model fails, and enough of the rest."""
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    ranks = np.arange(count)
    if count > 2 * _TAIL + _BODY:
        body = ndtr(np.linspace(1, -1, _BODY) * ndtri(_TAIL / count)) * count
        ranks = np.concatenate([ranks[:_TAIL], body.astype(np.int64), ranks[-_TAIL:]])
    return ndtri((ranks + 0.5) / max(count, 1)), ordered[ranks]
