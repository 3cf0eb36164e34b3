"""What a fit found, how it went, and how well it suits the data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, sparray, spmatrix
from scipy.special import ndtr, ndtri

from fasthmm._data import checks, read_dataset
from fasthmm._docstrings import shared_parameters
from fasthmm._typing import Array
from fasthmm.plot._canvas import AS_TEXT, MOST_NAMED, Timeline, axes, legend, state_names
from fasthmm.plot._series import WIDE, draw_line

if TYPE_CHECKING:  # They would load scikit-learn.
    from fasthmm._tools.selection import Selection
    from fasthmm.base import BaseHMM

_MOST_WRITTEN, _MOST_CELLS = 10, 200  # States whose entries are written out, and drawn singly.
_TAIL, _BODY = 500, 1000  # Points of a quantile plot.


@shared_parameters
def transitions(
    model: BaseHMM | ArrayLike | sparray | spmatrix,
    *,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a transition matrix as a heat map.

    Of very many states, a cell shows the largest entry of a block.

    Parameters
    ----------
    model : estimator, or array-like or sparse matrix of shape (K, K)
        A model that has `transmat_`, or the matrix itself. Its `state_names_` are the default
        `labels`.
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
    if hasattr(model, "get_params"):
        if not hasattr(model, "transmat_"):
            raise ValueError("model has no transmat_: fit it, or pass a transition matrix")
        given = given.transmat_
        labels = getattr(model, "state_names_", None) if labels is None else labels
    n_states = max(np.shape(given), default=1)
    matrix = checks.read_transmat(given, "transmat_", n_states)
    names = state_names(labels, n_states)
    block = -(-n_states // _MOST_CELLS)
    cells = _block_maxima(matrix, block)

    ax, end = axes(ax, (5.0, 4.0)), len(cells) * block - 0.5
    image = ax.imshow(cells, "Blues", vmin=0, extent=(-0.5, end, end, -0.5), interpolation="none")
    ax.figure.colorbar(image, ax=ax, label="probability" if block == 1 else "largest probability")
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
    *,
    kind: Literal["quantiles", "time"] = "quantiles",
    index: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw pseudo-residuals against normal quantiles, or against time.

    Under a good model they follow the diagonal, and 95% lie between the dashed lines.

    Parameters
    ----------
    residuals : array-like of shape (T, D)
        The result of `pseudo_residuals`.
    kind : {"quantiles", "time"}
        What to draw them against.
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
    if kind not in ("quantiles", "time"):
        raise ValueError(f"kind must be 'quantiles' or 'time', but is {kind!r}")
    data = read_dataset(residuals, name="residuals")
    if kind == "time":
        timeline = Timeline(residuals, index, data.n_rows)
        ax = axes(ax, WIDE)
        lines = [draw_line(ax, timeline, each, f"C{at}") for at, each in enumerate(data.values.T)]
        for level in ndtri([0.025, 0.975]):
            ax.axhline(level, color="black", linestyle="--", linewidth=0.8)
        timeline.mark(ax)
    else:
        ax = axes(ax)
        lines = [ax.plot(*_quantile_pairs(each), ".", ms=4)[0] for each in data.values.T]
        ax.axline((0, 0), slope=1, color="black", linewidth=0.8)
        ax.set_xlabel("normal quantile")
    ax.set_ylabel("pseudo-residual")
    if 1 < len(lines) <= 10:
        legend(ax, lines, data.schema.columns or range(len(lines)), "column")
    return ax


def _quantile_pairs(values: Array) -> tuple[Array, Array]:
    """Every point of the tails, where a model fails, and enough of the rest."""
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    ranks = np.arange(count)
    if count > 2 * _TAIL + _BODY:
        body = ndtr(np.linspace(1, -1, _BODY) * ndtri(_TAIL / count)) * count
        ranks = np.concatenate([ranks[:_TAIL], body.astype(np.int64), ranks[-_TAIL:]])
    return ndtri((ranks + 0.5) / max(count, 1)), ordered[ranks]
