"""The running state of `partial_fit`, and the statistics in it, as named values.

Format 1 holds the families' statistics as they are laid out in `_RECORDS`, and the arrays in
`Sums.transitions` and `Sums.emission` under their keys. All of them pass through `take_apart` and
`put_together`, so a statistic that changes its class, key or shape is converted there.
"""

from typing import Any

from fasthmm._data import Schema
from fasthmm._fit.online import Running
from fasthmm._io.registry import newer
from fasthmm._model.model import Sums
from fasthmm.emissions import custom, gamma, von_mises
from fasthmm.emissions._autoregression.least_squares import LagRegression
from fasthmm.emissions._histograms import Tally
from fasthmm.emissions._linear import Spread
from fasthmm.emissions._normal.moments import Moments

# The names and fields are part of the format. If a class changes, convert here.
_RECORDS: dict[str, tuple[Any, str]] = {
    "input": (Schema, "columns symbols"),
    "running": (
        Running,
        "values unseen floors n_batches n_rows anchor anchor_rows doubt sums occupancy",
    ),
    "sums": (Sums, "log_likelihood starts transitions emission"),
    "moments": (Moments, "count mean scatter"),
    "regression": (LagRegression, "slopes moments"),
    "spread": (Spread, "divergence count mean scatter"),
    "tally": (Tally, "table"),
    "custom": (custom._Sums, "arrays"),
}
_DIVERGENCES = {"gamma": gamma.divergence, "squared": von_mises.squared_distance}
KINDS = {kind: name for name, (kind, _) in _RECORDS.items()}


def take_apart(record: Any) -> dict[str, Any]:
    name = KINDS[type(record)]
    held = getattr(record, "_fields", None) or getattr(record, "__slots__", None) or vars(record)
    fields = {field: getattr(record, field) for field in held}
    if name == "spread":
        fields["divergence"] = {known: its for its, known in _DIVERGENCES.items()}[
            record.divergence
        ]
    return {"kind": name, **fields}


def put_together(kind: str, **fields: Any) -> Any:
    if kind not in _RECORDS:
        raise newer(f"the record {kind!r:.100}")
    build, names = _RECORDS[kind]
    if fields.keys() != set(names.split()):
        raise ValueError(f"the record {kind!r} has the fields {list(fields)!r:.200}, not {names}")
    if issubclass(build, tuple):
        return build(**fields)
    if kind == "spread":
        fields["divergence"] = _DIVERGENCES[fields["divergence"]]
    record = object.__new__(build)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
