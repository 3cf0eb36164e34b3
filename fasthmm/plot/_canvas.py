"""What the plots share: axes, colours, users' text and the time axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, dates
from matplotlib.axes import Axes

from fasthmm._data import checks
from fasthmm._data.groups import sort_arguments
from fasthmm._data.tables import as_plain
from fasthmm._typing import Array

MOST_NAMED = 20  # States that a legend or an axis names one by one.
MOST_PANELS = 9
_MOST_STARTS, _MOST_IDS = 100, 12  # Of sequences that are marked, and named.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None, size: tuple[float, float] = (6.0, 4.0)) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def panels(ax: Any, count: int, what: str, *, over_time: bool = False) -> list[Axes]:
    """The user's axes, or new ones: three to a row, or all in one column `over_time`."""
    if ax is not None:
        given = [ax] if isinstance(ax, Axes) else list(np.ravel(ax))
        if len(given) != count:
            raise ValueError(f"ax must list {count} axes, one for each panel, but has {len(given)}")
        return given
    if count > MOST_PANELS:
        raise ValueError(f"a new figure has {MOST_PANELS} panels at most, not for {count} {what}")
    from matplotlib import pyplot

    n_columns = 1 if over_time else 2 if count == 4 else min(count, 3)
    n_rows = -(-count // n_columns)
    size = (9.0, 1.4 + 1.8 * n_rows) if over_time else (1.5 + 4.0 * n_columns, 3.5 * n_rows)
    made = pyplot.subplots(
        n_rows, n_columns, figsize=size, layout="constrained", squeeze=False, sharex=over_time
    )[1].ravel()
    for spare in made[count:]:
        spare.remove()
    return list(made[:count])


def colours_of(n_states: int) -> Array:
    """Ten dark colours and then ten light ones, so that a state keeps its own in every picture."""
    return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:n_states])


def names_of(model: Any, labels: Any) -> list[str]:
    """What a legend or a title calls each of a model's states."""
    if (n_states := model.n_components) > MOST_NAMED:
        raise ValueError(f"this picture tells {MOST_NAMED} states apart at most, not {n_states}")
    labels = getattr(model, "state_names_", None) if labels is None else labels
    names = state_names(labels, n_states)
    return [f"state {name}" for name in names] if labels is None else names


def typical_matrix(model: Any, part: Any) -> Any:
    """`transmat_`, or else the one in the transition model `part`, unless covariates rule it."""
    if hasattr(model, "transmat_"):
        return model.transmat_
    return None if part is None or part.refers_to_covariates() else part.transmat


def read_interval(dt: Any, is_continuous: bool) -> float | None:
    if is_continuous and dt is None:
        raise ValueError("in continuous time the probabilities depend on the interval: pass dt")
    if dt is None:
        return None
    if not is_continuous:
        raise ValueError("dt applies only to a model with ContinuousTime transitions")
    if not 0 <= (interval := float(checks.read_number(dt, "dt"))) < np.inf:
        raise ValueError(f"dt must be finite and not negative, but is {dt}")
    return interval


def state_names(labels: Any, n_states: int) -> list[str]:
    """The user's labels, or else the numbers of as many states as are ever named."""
    if labels is None:
        return [str(state) for state in range(min(n_states, MOST_NAMED))]
    if isinstance(labels, dict) or len(labels) != n_states:
        raise ValueError(f"labels must list a name for each of {n_states} states: {labels!r:.200}")
    return [str(label) for label in labels]


def legend(ax: Axes, handles: Sequence[Any], names: Sequence[Any], title: str | None) -> None:
    """Beside the axes. The text is set afterwards, since matplotlib hides a name such as _x."""
    box = ax.legend(
        handles,
        ["name"] * len(names),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=1 + (len(names) - 1) // 10,
        frameon=False,
    )
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=str(name), **AS_TEXT)


def by_group(
    groups: Any, lengths: Any, X: Any, path: Any, index: Any
) -> tuple[Any, Any, Any, Any, Sequence[Any]]:
    """`lengths`, `X`, `path` and `index` with each group's rows together, and the groups' IDs."""
    if groups is None:
        return lengths, X, path, index, ()
    given = {"X": path if X is None else X, "lengths": lengths}
    grouping = sort_arguments(groups, given)
    if X is None:
        path = given["X"]
    else:
        X, path = given["X"], None if path is None else grouping.sorted(path, "path")
    if index is not None and grouping.order is not None:
        is_pandas = hasattr(index, "is_monotonic_increasing") and len(index) == len(grouping.order)
        index = index.take(grouping.order) if is_pandas else grouping.sorted(index, "index")
    return grouping.lengths, X, path, index, list(grouping.ids)


class Timeline:
    """Where each row lies on the x axis: at `index`, at the data's own index, or at its number."""

    def __init__(self, data: Any, index: Any, bounds: Array) -> None:
        n_rows, self.starts = int(bounds[-1]), bounds[1:-1]  # Of the sequences but the first.
        self.places, self.is_dated, self.zone = np.arange(float(n_rows)), False, None
        self.name = "row"
        own = getattr(data, "index", None)
        if index is not None:
            self._read(index, n_rows)
        elif hasattr(own, "is_monotonic_increasing"):
            try:
                self._read(own, n_rows)
            except ValueError:  # Such as names, or dates that restart with each sequence.
                return

    def _read(self, index: Any, n_rows: int) -> None:
        name, zone = getattr(index, "name", None), None
        stamps = getattr(index, "array", index)  # pandas' dates, without a Python object for each.
        if hasattr(stamps, "start_time"):
            stamps = stamps.start_time
        if (zone := getattr(stamps, "tz", None)) is not None:
            stamps = stamps.tz_convert(None)
        values = _as_stamps(stamps)
        if values.shape != (n_rows,):
            raise ValueError(f"index must have shape ({n_rows},), but has {values.shape}")
        is_dated = values.dtype.kind == "M" or hasattr(values[0], "toordinal")
        if is_dated:
            zone = zone or getattr(values[0], "tzinfo", None)
            zone = zone or getattr(getattr(index, "dtype", None), "time_zone", None)
            places = dates.date2num(values)
        elif values.dtype.kind == "m":
            places, name = values / np.timedelta64(1, "s"), "seconds"
        elif values.dtype.kind in "iuf":
            places = values.astype(np.float64)
        else:
            raise ValueError(f"index must hold dates or numbers, but starts with {values[0]!r}")
        rising = np.isfinite(places) & np.append(True, places[1:] >= places[:-1])
        if not rising.all():
            row = rising.argmin()
            raise ValueError(f"index must be in rising order, but has {values[row]} at row {row}")
        self.places, self.is_dated, self.zone, self.name = places, is_dated, zone, name or ""

    def edges(self, rows: Array) -> Array:
        """Where the given rows begin: halfway from the row before. Row T is the end."""
        places = self.places
        first, last = (
            (places[1] - places[0], places[-1] - places[-2]) if places[1:].size else (1, 1)
        )
        padded = np.concatenate([[places[0] - first], places, [places[-1] + last]])
        return (padded[rows] + padded[rows + 1]) / 2

    def name_sequences(self, ax: Axes, ids: Sequence[Any]) -> None:
        if not 0 < len(ids) <= _MOST_IDS:
            return
        ends = self.edges(np.r_[0, self.starts, len(self.places)])
        style = {"ha": "center", "va": "bottom", "size": "small", **AS_TEXT}
        for middle, name in zip((ends[1:] + ends[:-1]) / 2, ids, strict=True):
            ax.text(middle, 1.01, str(name), transform=ax.get_xaxis_transform(), **style)

    def mark(self, ax: Axes) -> None:
        if self.is_dated:
            ax.xaxis_date(self.zone)
            locator = dates.AutoDateLocator(self.zone)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, self.zone))
        if 0 < len(self.starts) <= _MOST_STARTS:
            places, heights = self.edges(self.starts), ax.get_xaxis_transform()
            ax.vlines(places, 0, 1, "white", transform=heights, linewidth=4)
            ax.vlines(places, 0, 1, "black", "dashed", transform=heights, linewidth=1)
        ax.set_xlim(*self.edges(np.array([0, len(self.places)])))
        ax.set_xlabel(str(self.name), **AS_TEXT)


def _as_stamps(stamps: Any) -> Array:
    if not isinstance(stamps, list | tuple):
        return as_plain(stamps)
    for row, stamp in enumerate(stamps):
        if np.ma.is_masked(stamp):
            raise ValueError(f"index has a missing value at row {row}")
    return np.asarray(stamps)


def bins(n_items: int, most: int) -> Array:
    """The bounds of at most `most` runs of about equal length."""
    n_bins = min(n_items, most)
    return np.arange(n_bins + 1) * n_items // n_bins
