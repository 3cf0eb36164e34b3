"""A model in words and small tables, of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Schema, checks
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.record import LastFit
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.transitions import SemiMarkov

_MOST_STATES, _MOST_COLUMNS, _MOST_LIKELY, _LONGEST_NAME = 20, 8, 5, 20


class Summary(str):
    """Text that a REPL shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


class ByState(NamedTuple):
    """A table that still lacks its first column, the states."""

    title: str
    lines: list[str]  # The headings, and a line for each state that is shown.
    n_states: int
    shared: bool = False


Section = str | ByState


def join(sections: Iterable[Section], states: Sequence[Any]) -> Summary:
    """`states` has their names or numbers."""
    return Summary("\n\n".join(s if isinstance(s, str) else _text(s, states) for s in sections))


def describe_fit(
    monitor: ConvergenceMonitor, objective: str, n_batches: int, edited: Sequence[str]
) -> str:
    """`n_batches` steps of online EM, and then edits, may have followed the monitor's fit."""
    if n_batches:
        text = f"The parameters come from {counted(n_batches, 'step')} of partial_fit."
    elif not monitor.history:
        return "No iterations are on record."
    elif edited:
        text = "The record of the last fit does not describe these parameters."
    else:
        outcome = "converged" if monitor.converged else "had not converged"
        last = f"{objective} {monitor.history[-1]:.4f}"
        text = f"The last fit {outcome} after {counted(monitor.iter, 'iteration')}, at {last}."
    return f"{text}\nEdited since: {checks.listed(edited, spell=_name)}." if edited else text


def describe_data(record: LastFit, monitor: ConvergenceMonitor, n_free: int | None) -> str:
    """A further line on the fit. Only after convergence is the monitor's figure the model's own."""
    if record.n_rows is None:
        return ""
    text = f"\nIts data had {counted(record.n_rows, 'row')}."
    if n_free is None:
        return text
    if record.n_modelled is None or not monitor.converged:
        return f"{text} For AIC and BIC, call aic and bic."
    deviance = -2 * monitor.history[-1]
    aic, bic = deviance + 2 * n_free, deviance + n_free * np.log(record.n_modelled)
    return f"{text} AIC is {aic:.2f} and BIC is {bic:.2f}."


def describe_transitions(
    model: Model, states: Sequence[Any], covariates: Any, is_fitted: bool, unseen: Array | None
) -> Iterator[Section]:
    """`is_fitted` says whether a fit left `model` so, without seeing the transitions `unseen`."""
    if (tables := model.transitions.tables(model.start_weights())) is not None:
        yield from (_table(*table) for table in islice(tables, 2 + _MOST_COLUMNS))
        return
    if (log_odds := model.transitions.log_odds()) is None:
        yield from _describe_chain(model, states, unseen)
        return
    coefs, separated = log_odds
    if is_fitted:
        yield "Transitions depend on covariates. The fit left transmat_ at their means:"
        yield from _describe_chain(model, states, unseen)
        if separated is not None and separated.any():
            pairs = checks.listed(
                [f"{_name(states[i])} to {_name(states[j])}" for i, j in np.argwhere(separated)]
            )
            yield (
                f"Separation in the transitions from {pairs}.\n  For some or all covariates they "
                "always or never happen, so the sizes of their log-odds mean nothing."
            )
    else:
        yield "Transitions depend on covariates, and so do dwell times and stationary shares."
        if not model.start.follows_transitions:
            yield _table("States", ["start"], model.start_weights()[:, None])
    names = model.transitions.terms or model.transitions.covariate_keys() or covariates
    if names is None or len(names) != coefs.shape[2] - 1:
        names = range(coefs.shape[2] - 1)
    terms = ["intercept", *(f"slope of {_name(name)}" for name in names)]
    targets = [f"to {_name(state)}" for state in states[:_MOST_COLUMNS]]
    for at, term in enumerate(terms[:_MOST_COLUMNS]):
        yield _table(f"Log-odds against staying: {term}", targets, coefs[:, :, at])
    if len(terms) > _MOST_COLUMNS:
        yield f"... and {counted(len(terms) - _MOST_COLUMNS, 'more covariate')}"


def _describe_chain(model: Model, states: Sequence[Any], unseen: Array | None) -> Iterator[Section]:
    start, matrix = model.start_weights(), model.values()["transmat"]
    n_states, staying = len(start), matrix.diagonal()
    with np.errstate(divide="ignore"):
        dwell = 1 / np.maximum(1 - staying, 0)
    if isinstance(model.transitions, SemiMarkov):
        dwell = model.transitions.mean_durations()
        yield from _describe_durations(model.transitions)
    columns = np.column_stack([start, dwell, model.long_run_shares(unseen)])
    yield _table("States", ["start", "expected dwell", "stationary share"], columns)
    rows = matrix[:_MOST_STATES]
    rows = rows.toarray() if checks.is_sparse(rows) else rows
    if n_states <= _MOST_COLUMNS:
        yield _table("Transitions", (f"to {_name(state)}" for state in states), rows)
    else:
        yield _likeliest("Likeliest next states", rows, n_states, states)


def _describe_durations(part: SemiMarkov) -> Iterator[Section]:
    family, limit = part.durations, part.max_duration
    title = f"Durations: 1 + {type(family).__name__}" + (f", up to {limit:,} rows" if limit else "")
    if (table := family.symbol_probabilities()) is None:
        values = family.values()
        yield _table(title, values, np.hstack(list(values.values())))
    else:
        table = part.duration_probabilities(size := table.shape[1])
        yield _likeliest(f"{title}: likeliest lengths", table, len(table), range(1, size + 1))


def describe_emission(emission: Emission, schema: Schema) -> Iterator[Section]:
    emission = emission.unwrapped()
    groups = emission.column_groups()
    if groups[0].key is None:
        yield from _describe_family(emission, schema, "")
        return
    names = getattr(emission, "columns", None) or schema.columns
    for family, own, key in groups[:_MOST_COLUMNS]:
        symbols = {at: schema.symbols[old] for at, old in enumerate(own) if old in schema.symbols}
        shown = tuple(names[old] for old in own) if names else tuple(own)
        yield from _describe_family(family, Schema(shown, symbols), f" of {_name(key)}")
    if len(groups) > _MOST_COLUMNS:
        yield f"... and {counted(len(groups) - _MOST_COLUMNS, 'more part')}"


def _describe_family(family: Emission, schema: Schema, of: str) -> Iterator[Section]:
    inner = getattr(family, "family", None) if family.covariate_keys() else None
    title = ("" if inner is None else f"{type(inner).__name__} ") + type(family).__name__ + of
    if (table := family.symbol_probabilities()) is not None:
        labels = schema.symbols.get(0, range(family.n_named_symbols() or 0))
        yield _likeliest(
            f"{title}: likeliest of {table.shape[1]:,} symbols", table, len(table), labels
        )
        return
    values, columns = family.values(), schema.columns or range(family.n_columns() or 0)
    for parameter in family.parameters():
        value = values[parameter.name]
        if parameter.name == "coefficients" and family.covariate_keys():
            yield from _describe_coefficients(title, family, columns)
            continue
        if parameter.name == "coefficients" and family.n_lags:
            yield from _describe_lags(title, value, columns)
            continue
        named = columns if family.ends_in_columns(value) else ()
        yield _describe_parameter(title, parameter, value, named)


def _describe_coefficients(title: str, family: Any, columns: Sequence[Any]) -> Iterator[Section]:
    """A table for each column that a regression explains."""
    n_slopes, names = family.coefficients.shape[2] - 1, family.terms or family.covariate_keys()
    names = names[: len(names) - (family.offset is not None and not family.terms)]
    terms = ["intercept", *map(_name, names if len(names) == n_slopes else range(n_slopes))]
    offset = "" if family.offset is None else f", beside the offset {_name(family.offset)}"
    for at, column in enumerate(columns[:_MOST_COLUMNS]):
        whose = f" for column {_name(column)}" if len(columns) > 1 else ""
        rows = family.coefficients[:, at]
        yield _table(f"{title}: coefficients{whose}{offset}", terms[:_MOST_COLUMNS], rows)
    if len(columns) > _MOST_COLUMNS:
        yield f"... and {counted(len(columns) - _MOST_COLUMNS, 'more column')}"


def _describe_lags(title: str, coefficients: Array, columns: Sequence[Any]) -> Iterator[Section]:
    """A table for each column of an autoregression, from `[state, lag, column, earlier column]`."""
    is_vector, lags = len(columns) > 1, range(1, coefficients.shape[1] + 1)
    names = [_name(name) if isinstance(name, str) else f"column {name}" for name in columns]
    for at, name in enumerate(names[:_MOST_COLUMNS]):
        terms = (f"{each} " * is_vector + f"lag {lag}" for lag in lags for each in names)
        rows = coefficients[:, :, at].reshape(len(coefficients), -1)
        whose = f" for {name}" * is_vector
        yield _table(f"{title}: coefficients{whose}", islice(terms, _MOST_COLUMNS), rows)
    if len(columns) > _MOST_COLUMNS:
        yield f"... and {counted(len(columns) - _MOST_COLUMNS, 'more column')}"


def _describe_parameter(
    title: str, parameter: Parameter, value: Array, columns: Sequence[Any]
) -> ByState:
    """A row for each state. If the last axis is as long as `columns`, they name it."""
    title = f"{title}: {parameter.name}"
    if parameter.domain == "covariance":
        title, value = f"{title} (diagonals)", np.diagonal(value, axis1=-2, axis2=-1)
    by_state = (
        np.moveaxis(value, parameter.state_axes[0], 0) if parameter.state_axes else value[None]
    )
    shape = by_state.shape[1:]
    headings = []
    for flat in range(min(by_state[0].size, _MOST_COLUMNS)):
        place: list[Any] = list(np.unravel_index(flat, shape)) if shape else []
        if shape[-1:] == (len(columns),):
            place[-1] = columns[place[-1]]
        headings.append(",".join(map(_name, place)))
    rows = by_state.reshape(len(by_state), -1)
    return _table(title, headings, rows, shared=not parameter.state_axes)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _name(label: Any) -> str:
    """Users' text on one short line, without control characters."""
    text = str(label)
    if not text.isprintable() or text != text.strip() or not text:
        text = repr(text)
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def _table(title: str, headings: Iterable[str], rows: Array, shared: bool = False) -> ByState:
    cells = [list(headings)]
    for row in rows[:_MOST_STATES, :_MOST_COLUMNS]:
        cells.append([f"{value:.4g}" for value in row])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in cells]
    if rows.shape[1] > _MOST_COLUMNS:
        title += f" (the first {_MOST_COLUMNS} of {rows.shape[1]:,} columns)"
    return ByState(title, lines, len(rows), shared)


def _likeliest(title: str, rows: Array, n_states: int, labels: Any) -> ByState:
    """The largest entries of each row. A column past the labels is that of pooled symbols."""
    lines = [""]
    for row in rows[:_MOST_STATES]:
        best = [at for at in np.argsort(-row, kind="stable")[:_MOST_LIKELY] if row[at]]
        names = [_name(labels[at]) if at < len(labels) else "(pooled)" for at in best]
        entries = (f"{name}: {row[at]:.3g}" for name, at in zip(names, best, strict=True))
        lines.append("   ".join(entries))
    return ByState(title, lines, n_states)


def _text(table: ByState, states: Sequence[Any]) -> str:
    title, lines, n_states, shared = table
    names = ["state", *(["all"] if shared else map(_name, states[: len(lines) - 1]))]
    width = max(map(len, names))
    lines = [f"{name:>{width}}  {line}".rstrip() for name, line in zip(names, lines, strict=True)]
    if n_states > _MOST_STATES:
        lines.append(f"... and {counted(n_states - _MOST_STATES, 'more state')}")
    return "\n  ".join([title, *lines])
