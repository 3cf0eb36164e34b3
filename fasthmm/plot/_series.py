"""Plots of states and their probabilities over time."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import QuadMesh
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from fasthmm._data import Dataset, read_dataset
from fasthmm._docstrings import shared_parameters
from fasthmm._inference.paths import segments
from fasthmm._typing import Array, Data
from fasthmm.plot._canvas import (
    AS_TEXT,
    MOST_NAMED,
    MOST_PANELS,
    Timeline,
    axes,
    bins,
    by_group,
    colours_of,
    legend,
    panels,
    state_names,
)

WIDE = (9.0, 3.2)
_MOST_COLUMNS, _MOST_ROWS = 2000, 100  # Of cells, which are then about as fine as pixels.
_SHADE = 0.45  # Of a state's colour, so that the data stands out.
_INKS = ("black", "crimson", "darkgreen", "blue", "darkviolet", "saddlebrown")


@shared_parameters
def states(
    X: ArrayLike | None,
    path: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    index: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes:
    """Draw each column in a panel, over a band in the colour of each row's state.

    A dashed line marks where a sequence begins. Where states change too often to be drawn one by
    one, each stretch of the band is split from bottom to top by their shares.

    Parameters
    ----------
    X : array-like of shape (T, D), data frame, or None
        The data, with a line for each column. With None there is only the band.
    path : array-like of shape (T,)
        The state of each row, as from `predict`.
    lengths, groups, index, labels
    ax : matplotlib.axes.Axes or a list of them, optional
        One for each column, or one for all. By default they are in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel.

    Examples
    --------
    >>> ax = fasthmm.plot.states([0.1, 0.3, 2.9, 3.2], [0, 0, 1, 1], labels=["low", "high"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['low', 'high']
    """
    lengths, X, path, index, ids = by_group(groups, lengths, X, path, index)
    visits = read_dataset(path, lengths, one_column=True, name="path")
    if visits.has_missing:
        raise ValueError("path must give a state for every row, but has missing values")
    visits.require_counts()
    given: Any = visits.schema.symbols.get(0) if labels is None else labels
    n_states = max(int(visits.high) + 1, 0 if given is None else len(given))
    names = state_names(given, n_states)
    data = None if X is None else read_dataset(X)
    if data is not None and data.n_rows != visits.n_rows:
        raise ValueError(f"X has {data.n_rows} rows, but path has {visits.n_rows}")
    sequences = visits if data is None or visits.n_sequences > 1 else data
    timeline = Timeline(path if X is None else X, index, sequences.bounds)
    n_columns = 1 if data is None else data.n_columns
    is_shared = isinstance(ax, Axes) or (ax is None and n_columns > MOST_PANELS)
    all_axes = panels(ax, 1 if is_shared else n_columns, "columns", over_time=True)

    colours = _colours(n_states)
    bounds, cells = _band(visits.values[:, 0].astype(np.int64))
    corners = np.meshgrid(timeline.edges(bounds), np.linspace(0, 1, len(cells) + 1))
    shades = _faded(colours.to_rgba(cells)).reshape(-1, 4)
    for at, own in enumerate(all_axes):
        band = QuadMesh(np.stack(corners, axis=-1), facecolors=shades, antialiased=False, zorder=0)
        band.set(transform=own.get_xaxis_transform(), rasterized=cells.size > _MOST_COLUMNS)
        own.add_collection(band, autolim=False)
        if data is None:
            own.set_yticks([])
        lines = [] if data is None else _draw_lines(own, timeline, data, X, at, is_shared)
        timeline.mark(own)
        if ax is None and own is not all_axes[-1]:
            own.set_xlabel("")

    timeline.name_sequences(all_axes[0], ids)
    handles: list[Any] = []
    if n_states <= MOST_NAMED:
        handles = [Patch(color=shade) for shade in _faded(colours.to_rgba(np.arange(n_states)))]
        names = [f"state {name}" for name in names] if given is None else names
    else:
        all_axes[0].figure.colorbar(colours, ax=all_axes, label="state", alpha=_SHADE)
        names = []
    if data is not None and 1 < len(lines) <= len(_INKS):
        handles += lines
        names += map(str, data.schema.columns or [f"column {at}" for at in range(len(lines))])
    if handles:
        legend(all_axes[0], handles, names, None)
    return all_axes[0]


@shared_parameters
def probabilities(
    probabilities: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    index: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probabilities of the states over time: stacked, or as a map for many states.

    More rows than a picture can show are averaged in stretches.

    Parameters
    ----------
    probabilities : array-like of shape (T, K)
        The result of `filter` or `predict_proba`.
    lengths, groups, index, labels, ax

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> ax = fasthmm.plot.probabilities([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]])
    >>> ax.get_ylabel()
    'probability'
    """
    lengths, probabilities, _, index, ids = by_group(groups, lengths, probabilities, None, index)
    data = read_dataset(probabilities, lengths, name="probabilities")
    if data.low < 0 or data.high > 1 + 1e-6:
        data.require(lambda block: (block >= 0) & (block <= 1 + 1e-6), "numbers from 0 to 1")
    n_states = data.n_columns
    names = state_names(data.schema.columns if labels is None else labels, n_states)
    timeline = Timeline(probabilities, index, data.bounds)
    bounds = bins(data.n_rows, _MOST_COLUMNS)
    means = np.add.reduceat(data.values, bounds[:-1], dtype=float) / np.diff(bounds)[:, None]

    ax, edges = axes(ax, WIDE), timeline.edges(bounds)
    if n_states <= MOST_NAMED:
        colours = _colours(n_states).to_rgba(np.arange(n_states))
        heights = np.vstack([means, means[-1]]).T
        areas = ax.stackplot(edges, heights, colors=colours, step="post", linewidth=0)
        legend(ax, areas, names, "state")
        ax.set(ylim=(0, 1), ylabel="probability")
    else:
        groups = bins(n_states, _MOST_ROWS)
        cells = np.add.reduceat(means, groups[:-1], axis=1).T
        mesh = ax.pcolormesh(edges, groups - 0.5, cells, cmap="Blues", vmin=0, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label="probability")
        ax.set_ylabel("state")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    timeline.mark(ax)
    timeline.name_sequences(ax, ids)
    return ax


def _colours(n_states: int) -> ScalarMappable:
    """Up to `MOST_NAMED`, a state has the same colour whatever the number of states."""
    if n_states > MOST_NAMED:
        return ScalarMappable(Normalize(-0.5, n_states - 0.5), "turbo")
    return ScalarMappable(Normalize(-0.5, 19.5), ListedColormap(colours_of(MOST_NAMED)))


def _faded(colours: Array) -> Array:
    return 1 - _SHADE * (1 - colours)


def _band(path: Array) -> tuple[Array, Array]:
    """The rows that bound the band's columns, and the state of each `[height, column]`."""
    if np.count_nonzero(path[1:] != path[:-1]) < _MOST_COLUMNS:
        runs = segments(path)
        return np.append(runs.start, len(path)), runs.state[None]
    bounds = bins(len(path), _MOST_COLUMNS)
    sizes = np.diff(bounds)
    by_column = path[np.lexsort((path, np.repeat(np.arange(len(sizes)), sizes)))]
    heights = (np.arange(_MOST_ROWS)[:, None] + 0.5) / _MOST_ROWS
    return bounds, by_column[bounds[:-1] + (heights * sizes).astype(np.int64)]


def _draw_lines(
    ax: Axes, timeline: Timeline, data: Dataset, X: Any, at: int, is_shared: bool
) -> list[Line2D]:
    """The column `at` with its name and symbols, or all columns if they share the axes."""
    if is_shared and data.n_columns > 1:
        inks = zip(data.values.T, cycle(_INKS))
        return [draw_line(ax, timeline, column, ink) for column, ink in inks]
    unnamed = f"column {at}" if data.n_columns > 1 else getattr(X, "name", None)
    name = data.schema.columns[at] if data.schema.columns else unnamed
    line = draw_line(ax, timeline, data.values[:, at], _INKS[0])
    ax.set_ylabel("" if name is None else str(name), **AS_TEXT)
    if 0 < len(symbols := data.schema.symbols.get(at, ())) <= MOST_NAMED:
        ax.set_yticks(range(len(symbols)), [str(symbol) for symbol in symbols], **AS_TEXT)
    return [line]


def draw_line(ax: Axes, timeline: Timeline, values: Array, colour: str) -> Line2D:
    """A line with gaps. Of very many rows it keeps the extremes of each stretch, as pixels do."""
    places, values = timeline.places, values.astype(np.float64)
    opacity = float(np.clip(400 / len(values), 0.4, 1))  # A solid blot would hide the states.
    if len(values) > 10 * _MOST_COLUMNS:
        firsts = bins(len(values), 2 * _MOST_COLUMNS)[:-1]
        extremes = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
        places, values = np.repeat(places[firsts], 2), np.column_stack(extremes).ravel()
    elif len(starts := timeline.starts):  # No line joins two sequences.
        places = np.insert(places, starts, places[starts])
        values = np.insert(values, starts, np.nan)
    gaps = np.pad(np.isnan(values), 1, constant_values=True)
    alone = gaps[:-2] & gaps[2:] & ~gaps[1:-1]  # A line would not show these.
    dots: dict[str, Any] = {"marker": ".", "markevery": alone, "ms": 3} if alone.any() else {}
    return ax.plot(places, values, color=colour, alpha=opacity, linewidth=0.7, **dots)[0]
