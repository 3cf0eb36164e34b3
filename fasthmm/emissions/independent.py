"""A family for each column or group of columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, Schema, read_dataset
from fasthmm._data.covariates import Covariates
from fasthmm._data.named_columns import Names
from fasthmm._data.reading import as_rows, read_layout
from fasthmm._data.tables import Column, Table
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.emission import ColumnGroup, Emission
from fasthmm._model.part import Parameter, derived
from fasthmm._simd import recordable
from fasthmm._typing import Array
from fasthmm.emissions._keys import Key, Layout, locate, only_named, read_keys, split
from fasthmm.emissions._normal.rows import keep_rows, past_lags


@dataclass(eq=False)
class Independent(Emission):
    """A family for each column or group of columns. The density is the product of theirs.

    `family[key]` is a part, and the parts' parameters are called "key.name".

    Parameters
    ----------
    parts : dict
        A family for each key. A key is a column's name, its position, or a tuple of those.
    columns : sequence of str or int, optional
        The names of the columns of samples, means and plain arrays, in order. A fit takes them from
        its data, and before that they follow the keys.

    Examples
    --------
    >>> from fasthmm.emissions import Bernoulli, Independent, Poisson
    >>> family = Independent({"calls": Poisson(), "rain": Bernoulli()}, columns=["calls", "rain"])
    >>> X = np.array([[0, 1], [1, 1], [9, 0], [12, 1]])
    >>> model = fasthmm.HMM(2, family).fit(X, states=[0, 0, 1, 1])
    >>> model.emission_["calls"].lambdas.ravel()
    array([ 0.5, 10.5])
    """

    parts: Mapping[Any, Any]
    columns: Sequence[str | int] | None = None

    takes_labels = True  # Each part decides.

    def __getitem__(self, key: Any) -> Any:
        return self.parts[key]

    @property
    def closed_form(self) -> bool:  # type: ignore[override]
        return all(part.closed_form for part in self.parts.values())

    @property
    def is_recordable(self) -> bool:  # type: ignore[override]
        return all(part.is_recordable for part in self.parts.values())

    @property
    def discrete(self) -> Any:  # type: ignore[override]
        """One answer for each column, where they differ."""
        flags = self._joined(np.full(len(own), p.discrete) for p, own in self._with_positions())
        return bool(flags[0]) if flags.all() == flags.any() else flags

    @property
    def n_lags(self) -> int:  # type: ignore[override]
        return max(part.n_lags for part in self.parts.values())

    @property
    def reads_own_symbols(self) -> bool:  # type: ignore[override]
        return any(part.reads_own_symbols for _, part in self._prefixed())

    @derived
    def _keys(self) -> tuple[Key, ...]:
        return read_keys(self.parts)

    @derived
    def _prefixed(self) -> list[tuple[str, Any]]:
        parts = self.parts
        families = parts.values() if isinstance(parts, Mapping) else ()
        if not families or not all(isinstance(part, Emission) for part in families):
            raise ValueError(
                f"Independent takes a dict from columns to families, such as "
                f"{{'step': Gamma()}}, but has {parts!r}"
            )
        prefixes = [",".join(map(str, key)) + "." for key in self._keys()]
        if len(set(prefixes)) < len(prefixes):
            raise ValueError(f"the keys of Independent must read differently: {list(parts)}")
        return list(zip(prefixes, families, strict=True))

    def _with_parts(self, parts: Iterable[Emission]) -> Self:
        return self.replace(parts=dict(zip(self.parts, parts, strict=True)))

    def layout(self, data: Dataset | None = None) -> Layout:
        """The positions of each part's columns, in `data` or else in samples and means."""
        names = data.schema.columns if data is not None else None
        return locate(self._keys(), names or tuple(self.columns or ()))

    def _with_data(self, data: Dataset) -> Iterator[tuple[Any, Dataset]]:
        return zip(self.parts.values(), split(data, self.layout(data)), strict=True)

    def _with_positions(self) -> Iterator[tuple[Any, list[int]]]:
        return zip(self.parts.values(), map(list, self.layout()), strict=True)

    def _joined(self, pieces: Iterable[Array]) -> Array:
        """The parts' results, side by side on the last axis in the order of the columns."""
        order = np.argsort([position for group in self.layout() for position in group])
        return np.concatenate(list(pieces), axis=-1).take(order, axis=-1)

    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(
            parameter._replace(name=prefix + parameter.name)
            for prefix, part in self._prefixed()
            for parameter in part.parameters()
        )

    def covariate_keys(self) -> tuple[str | int, ...]:
        keys = (key for _, part in self._prefixed() for key in part.covariate_keys())
        return tuple(dict.fromkeys(keys))

    def values(self) -> dict[str, Any]:
        return {
            prefix + name: value
            for prefix, part in self._prefixed()
            for name, value in part.values().items()
        }

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return self._with_parts(
            part.with_values({name: values[prefix + name] for name in _own(prefix, part, values)})
            for prefix, part in self._prefixed()
        )

    def _match_frames(self, labels: dict[str, Names], schema: Schema) -> tuple[Self, Schema]:
        layout, known = self.layout(), schema.columns or self.columns
        keys = dict(zip(sum(layout, ()), sum(self._keys(), ()), strict=True))
        names = [known[at] if known else keys[at] for at in range(len(keys))]
        parts, symbols = {}, dict(schema.symbols)
        for (key, part), positions in zip(self.parts.items(), layout, strict=True):
            columns = tuple(names[at] for at in positions)
            is_named = bool(known) or all(isinstance(name, str) for name in columns)
            own = {at: symbols[old] for at, old in enumerate(positions) if old in symbols}
            try:
                parts[key], found = part.by_name(Schema(columns if is_named else None, own))
            except ValueError as error:
                raise ValueError(f"in the part for {key!r}: {error}") from None
            if found.columns and not is_named:
                raise ValueError(
                    f"the part for {key!r} has parameters with the columns {list(found.columns)}, "
                    "but its key gives only positions. Use names as keys, or arrays as parameters"
                )
            symbols |= {positions[at]: each for at, each in found.symbols.items()}
        # Symbols go by position, so the order must be settled.
        if len(symbols) > len(schema.symbols):
            is_named = bool(known) or all(isinstance(name, str) for name in names)
            schema = Schema(tuple(names) if is_named else None, symbols)
        return self.replace(parts=parts), schema

    def checked(self, n_states: int) -> Self:
        parts = []
        for (prefix, part), positions in zip(self._prefixed(), self.layout(), strict=True):
            try:
                parts.append(part.checked(n_states))
                _require_fitting(parts[-1], len(positions))
                if parts[-1].n_state_lags:
                    raise ValueError("form='mean' works only by itself, not within Independent")
            except ValueError as error:
                raise ValueError(f"in the part for {prefix[:-1]!r}: {error}") from None
        return self._with_parts(parts)

    def lasting(self) -> Self:
        family = self._with_parts(part.lasting() for part in self.parts.values())
        return super(Independent, family).lasting()

    def contents(self) -> list[Any]:
        if not isinstance(self.parts, dict) or not all(
            isinstance(part, Emission) for part in self.parts.values()
        ):
            return super().contents()
        inner = (each for part in self.parts.values() for each in part.contents())
        return [type(self), self.columns, *self.parts, *inner]

    def take_states(self, states: Array) -> Self:
        return self._with_parts(part.take_states(states) for part in self.parts.values())

    def count_free(self, free: Set[str]) -> dict[str, int]:
        return {
            prefix + name: count
            for prefix, part in self._prefixed()
            for name, count in part.count_free(_own(prefix, part, free)).items()
        }

    def states_are_alike(self) -> bool:
        return all(part.states_are_alike() for part in self.parts.values())

    def n_columns(self) -> int:
        return sum(map(len, self._keys()))

    def read(self, X: Any, lengths: Any, schema: Schema | None, n_jobs: int | None = 1) -> Dataset:
        keys = self._keys()
        names = {column for key in keys for column in key if isinstance(column, str)}
        if len(names) == self.n_columns():
            X = only_named(X, names)
        if schema is not None and isinstance(X, list | tuple):
            X = as_rows(X, self.n_columns())
        if self.reads_own_symbols:
            data = self._read_by_parts(X, lengths, schema)
        else:
            data = read_dataset(X, lengths, schema=schema, n_jobs=n_jobs)
        shown = data.schema.columns or data.origin.columns
        if shown is None and names and schema is None and self.columns is None:
            raise ValueError(
                f"Independent has the keys {list(self.parts)}, but X's columns have no names. "
                "Pass a frame, use positions as keys, or give Independent the `columns` of X"
            )
        if shown is None or schema is None:
            return data
        found, own = (sum(layout, ()) for layout in (locate(keys, shown), self.layout()))
        return data.select_columns(np.take(found, np.argsort(own)))

    def _read_by_parts(self, X: Any, lengths: Any, schema: Schema | None) -> Dataset:
        """`read_dataset`, after the parts that pool or skip symbols have coded their columns."""
        table, own_lengths = read_layout(X, False, "X")
        table = table.for_model(schema and schema.columns, "X")
        is_ambiguous = own_lengths is not None and lengths is not None
        if is_ambiguous or not len(table) or table.shape[1] != self.n_columns():
            self.layout(data := read_dataset(X, lengths, schema=schema))  # One says what is wrong.
            return data
        found = locate(self._keys(), table.names) if table.names else self.layout()
        place = dict(zip(sum(self.layout(), ()), sum(found, ()), strict=True))
        columns = list(table.columns())
        labels: dict[int, Array] = {}
        known = {} if schema is None else dict(schema.symbols)
        for family, (position, *_), key in self.column_groups():
            if not family.reads_own_symbols:
                continue
            at = place[position]
            own = schema and Schema(None, {0: known.pop(at)} if at in known else {})
            try:
                coded = family.read(Table([columns[at]]), None, own)
            except ValueError as error:
                raise ValueError(f"in the part for {key!r}: {error}") from None
            columns[at] = Column(coded.values[:, 0])
            if coded.schema.symbols:
                labels[at] = coded.schema.symbols[0]
        lengths = lengths if own_lengths is None else own_lengths
        others = schema and Schema(schema.columns, known)
        data = read_dataset(Table(columns, table.names), lengths, schema=others)
        data.schema = Schema(
            data.schema.columns, dict(sorted((data.schema.symbols | labels).items()))
        )
        return data

    def check_data(self, data: Dataset) -> None:
        self.layout(data)  # Its message names the column.
        super().check_data(data)
        for part, own in self._with_data(data):
            part.check_data(own)

    def count_informative(self, data: Dataset) -> Array:
        return np.fromiter((p.count_informative(own) for p, own in self._with_data(data)), object)

    def require_informative(self, counts: Array, n_states: int) -> None:
        for part, own in zip(self.parts.values(), counts, strict=True):
            part.require_informative(own, n_states)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        family = self._with_parts(p.prepare(n_states, own) for p, own in self._with_data(data))
        return family.replace(columns=data.schema.columns or self.columns)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        return self._with_parts(
            p.initialize(n_states, own, rng) for p, own in self._with_data(data)
        )

    def likelihoods(self, data: Dataset) -> Likelihoods:
        likelihoods = [part.likelihoods(own) for part, own in self._with_data(data)]
        return _ProductLikelihoods(likelihoods, self._count_states(), data.bounds, self.n_lags)

    @derived
    def _count_states(self) -> int:
        values = self.values()
        return next(
            (values[p.name].shape[axis] for p in self.parameters() for axis in p.state_axes), 1
        )

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        by_part = _sums_by_part(sums, len(self.parts))
        return self._with_parts(
            part.m_step(own, _own(prefix, part, free))
            for (prefix, part), own in zip(self._prefixed(), by_part, strict=True)
        )

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        gradient: dict[str, Array] = {}
        value, by_part = 0.0, _sums_by_part(sums, len(self.parts))
        for (prefix, part), own in zip(self._prefixed(), by_part, strict=True):
            term, slopes = part.q_function(own)
            value += term
            gradient |= {prefix + name: slope for name, slope in slopes.items()}
        return value, gradient

    def m_step_by(
        self, step: Callable[..., Any], sums: Statistics, free: Set[str], prefix: str = ""
    ) -> Self:
        by_part = _sums_by_part(sums, len(self.parts))
        return self._with_parts(
            part.m_step_by(step, own, _own(key, part, free), prefix + key)
            for (key, part), own in zip(self._prefixed(), by_part, strict=True)
        )

    def keeping_rows(self, keep: bool) -> Self:
        return self._with_parts(part.keeping_rows(keep) for part in self.parts.values())

    def for_gradient(self) -> Self:
        return self._with_parts(part.for_gradient() for part in self.parts.values())

    def for_start(self) -> Self:
        return self._with_parts(part.for_start() for part in self.parts.values())

    def starts_in_one_step(self) -> bool:
        return all(part.starts_in_one_step() for part in self.parts.values())

    def typical_mean(self) -> Array:
        return self._joined(part.typical_mean() for part in self.parts.values())

    def embed(self, data: Dataset) -> Array:
        return np.hstack([part.embed(own) for part, own in self._with_data(data)])

    def column_groups(self, data: Dataset | None = None) -> list[ColumnGroup]:
        groups = []
        for (key, part), own in zip(self.parts.items(), self.layout(data), strict=True):
            if isinstance(part, Independent):
                for inner in part.column_groups():
                    groups.append(inner._replace(columns=[own[at] for at in inner.columns]))
            else:
                groups.append(ColumnGroup(part, list(own), key))
        return groups

    def floored(self, variances: Array, data: Dataset) -> Self:
        return self._with_parts(
            part.floored(floors, own) if (floors := variances[list(positions)]).any() else part
            for (part, own), positions in zip(self._with_data(data), self.layout(data), strict=True)
        )

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return self._joined(part.sample(states, rng) for part in self.parts.values())

    def sample_like(self, data: Dataset, states: Array, rng: np.random.Generator) -> Array:
        return self._joined(p.sample_like(own, states, rng) for p, own in self._with_data(data))

    def sample_at(
        self, states: Array, covariates: Covariates | None, rng: np.random.Generator
    ) -> Array:
        return self._joined(part.sample_at(states, covariates, rng) for part in self.parts.values())

    def mean(self) -> Array:
        return self._joined(part.mean() for part in self.parts.values())

    def cdf(self, values: Array) -> Array:
        return self._joined(part.cdf(values[:, own]) for part, own in self._with_positions())

    def given(self, history: Array) -> Self:
        return self._with_parts(
            part.given(_last_rows(history, part, own)) for part, own in self._with_positions()
        )

    def simulate(self, states: Array, history: Array, rng: np.random.Generator) -> Array:
        return self._joined(
            part.simulate(states, _last_rows(history, part, own), rng)
            for part, own in self._with_positions()
        )


class _ProductLikelihoods(Likelihoods):
    """The statistics of each part are named with its index and a dot in front."""

    def __init__(self, parts: list[Likelihoods], n_states: int, bounds: Array, n_lags: int) -> None:
        self.parts, self.bounds, self.n_lags = parts, bounds, n_lags
        self.width = n_states + 1 + sum(part.width for part in parts)
        self.cost = sum(part.cost + 0.2 * n_states for part in parts)
        self.n_statistics = sum(part.n_statistics for part in parts)

    def read(self, window: Window) -> list[Any]:
        return [part.read(window) for part in self.parts]

    def log_density(self, window: Window, observed: list[Any], out: Array) -> None:
        first, *others = self.parts
        first.log_density(window, observed[0], out)
        term = window.take(*out.shape)
        for part, seen in zip(others, observed[1:], strict=True):
            part.log_density(window, seen, term)
            recordable.add(out, term)
        if self.n_lags:  # No part may rule out a state in a row that is conditioned on.
            keep_rows(past_lags(window, self.bounds, self.n_lags), out, out)

    def new_statistics(self) -> Statistics:
        return {
            f"{index}.{name}": value
            for index, part in enumerate(self.parts)
            for name, value in part.new_statistics().items()
        }

    def accumulate(
        self, window: Window, observed: list[Any], weights: Array, sums: Statistics
    ) -> None:
        by_part = _sums_by_part(sums, len(self.parts))
        for index, (part, seen, own) in enumerate(zip(self.parts, observed, by_part, strict=True)):
            part.accumulate(window, seen, weights, own)
            sums.update((f"{index}.{name}", value) for name, value in own.items())


def _sums_by_part(sums: Statistics, n_parts: int) -> list[Statistics]:
    by_index: dict[str, Statistics] = {}
    for name, value in sums.items():
        index, _, own_name = name.partition(".")
        by_index.setdefault(index, {})[own_name] = value
    return [by_index.get(str(index), {}) for index in range(n_parts)]


def _last_rows(history: Array, part: Emission, columns: list[int]) -> Array:
    history = np.asarray(history)
    return history[..., max(history.shape[-2] - part.n_lags, 0) :, columns]


def _own(prefix: str, part: Emission, names: Mapping[str, Any] | Set[str]) -> set[str]:
    return {name for name in part.values() if prefix + name in names}


def _require_fitting(part: Emission, n_columns: int) -> None:
    if part.n_columns() not in (None, n_columns):
        raise ValueError(f"the family takes {part.n_columns()} columns, but has {n_columns}")
