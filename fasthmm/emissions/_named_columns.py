"""Parameters given as frames, whose columns go by name like those of the data."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fasthmm._data import Schema
from fasthmm._data.symbols import label_array
from fasthmm._data.tables import column_names, is_instance
from fasthmm._model.emission import Emission
from fasthmm.emissions._keys import read_keys
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.custom import CustomEmission
from fasthmm.emissions.independent import Independent
from fasthmm.emissions.mixture import GaussianMixture

Names = tuple[Any, ...]

_PLAIN = frozenset({np.ndarray, type(None)})
_MATRICES = ("covars", "dispersions", "coefficients")


def by_name(family: Emission, schema: Schema) -> tuple[Emission, Schema]:
    """`family` with arrays in the order of `schema` for its frames, and the schema of its data.

    Where `schema` has no names, the first frame supplies them.
    """
    values = family.values()
    if _PLAIN.issuperset(map(type, values.values())):
        return family, schema
    if not (labelled := {name: own for name in values if (own := labels_in(values[name]))}):
        return family, schema
    if isinstance(family, Independent):
        return _by_part(family, schema)
    if isinstance(family, Categorical) and "emissionprob" in labelled:
        return _by_symbol(family, schema, labelled["emissionprob"])
    columns, arrays = schema.columns, {}
    for name, _, domain, _ in family.parameters():
        if name in labelled and _ends_in_columns(family, name, labelled[name], columns):
            columns = columns or _own_order(labelled[name])
            is_square = _ends_in_matrices(family, name, domain, values[name])
            order = columns or tuple(range(len(labelled[name])))
            arrays[name] = _ordered(values[name], order, name, "the model's columns", is_square)
    if not arrays:
        return family, schema
    found = schema if columns is schema.columns else Schema(columns, schema.symbols)
    return family.with_values(arrays), found


def _by_symbol(family: Categorical, schema: Schema, labels: Names) -> tuple[Emission, Schema]:
    """The column of pooled symbols is the last, whatever it is called."""
    n_named = len(labels) - (family.min_count is not None)
    if 0 not in schema.symbols and (own := _own_order(labels[:n_named])):
        schema = schema._replace(symbols={0: label_array(list(own))})
    symbols = schema.symbols[0].tolist() if 0 in schema.symbols else range(n_named)
    table = _ordered(family.emissionprob, symbols, "emissionprob", "symbols_", n_named=n_named)
    return family.replace(emissionprob=table), schema


def _by_part(family: Independent, schema: Schema) -> tuple[Emission, Schema]:
    layout, known = family.layout(), schema.columns or family.columns
    keys = dict(zip(sum(layout, ()), sum(read_keys(family.parts), ()), strict=True))
    names = [known[at] if known else keys[at] for at in range(len(keys))]
    parts, symbols = {}, dict(schema.symbols)
    for (key, part), positions in zip(family.parts.items(), layout, strict=True):
        columns = tuple(names[at] for at in positions)
        is_named = bool(known) or all(isinstance(name, str) for name in columns)
        labels = {at: symbols[old] for at, old in enumerate(positions) if old in symbols}
        try:
            parts[key], found = by_name(part, Schema(columns if is_named else None, labels))
        except ValueError as error:
            raise ValueError(f"in the part for {key!r}: {error}") from None
        if found.columns and not is_named:
            raise ValueError(
                f"the part for {key!r} has parameters with the columns {list(found.columns)}, "
                "but its key gives only positions. Use names as keys, or arrays as parameters"
            )
        symbols |= {positions[at]: own for at, own in found.symbols.items()}
    if len(symbols) > len(schema.symbols):  # Symbols go by position, so the order must be settled.
        is_named = bool(known) or all(isinstance(name, str) for name in names)
        schema = Schema(tuple(names) if is_named else None, symbols)
    return family.replace(parts=parts), schema


def _ends_in_columns(family: Any, name: str, labels: Names, columns: Names | None) -> bool:
    if isinstance(family, CustomEmission):  # Only the names can tell.
        return set(map(_text, labels)) == set(map(_text, columns or ()))
    if isinstance(family, GaussianMixture):  # Weights and spherical variances end in components.
        return name == "means" or (name == "covars" and family.covariance_type != "spherical")
    return True


def _ends_in_matrices(family: Emission, name: str, domain: str, value: Any) -> bool:
    """Covariances of any type may be given as `(K, D, D)`, except in a mixture."""
    if domain == "covariance" or isinstance(family, CustomEmission | GaussianMixture):
        return domain == "covariance"
    return name in _MATRICES and np.ndim(value) > 2


def _own_order(labels: Names) -> Names | None:
    """None if the labels are just positions."""
    return None if set(map(_text, labels)) == set(map(str, range(len(labels)))) else labels


def _text(label: Any) -> str:
    """Some libraries allow only strings as the names of columns."""
    return str(int(label) if isinstance(label, Integral) else label)


def labels_in(value: Any) -> Names | None:
    """The column names of a frame, or of the first frame or row in nested lists."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if is_instance(value, "pandas", "Series"):
            return tuple(value.index)
    return None if type(value) is np.ndarray else column_names(value)


def _ordered(
    value: Any,
    order: Sequence[Any],
    name: str,
    other: str,
    is_square: bool = False,
    n_named: int | None = None,
) -> Any:
    """`value` with its columns in `order`, and if `is_square` its rows too."""
    if isinstance(value, list | tuple):
        return np.array([_ordered(each, order, name, other, is_square, n_named) for each in value])
    is_row = is_instance(value, "pandas", "Series")
    if (labels := tuple(value.index) if is_row else column_names(value)) is None:
        return value
    array, found = np.asarray(value), _positions(labels[:n_named], order)
    if found is None:
        raise ValueError(
            f"{name}_ has the columns {list(labels)!r:.300}, but {other} are {list(order)!r:.300}"
        )
    if is_square and array.shape == (len(labels),) * 2:
        index = tuple(getattr(value, "index", ()))
        rows = _positions(index, order) if _own_order(index) else None
        array = array[rows or found]
    return array[..., [*found, *range(len(found), len(labels))]]


def _positions(labels: Names, order: Sequence[Any]) -> list[int] | None:
    """Where each name in `order` is among `labels`. The default labels 0, 1, ... fit any names."""
    places = {_text(label): at for at, label in enumerate(labels)}
    if len(labels) != len(order):
        return None
    if len(places) == len(labels) and places.keys() == set(map(_text, order)):
        return [places[_text(each)] for each in order]
    return list(range(len(labels))) if labels == tuple(range(len(labels))) else None
