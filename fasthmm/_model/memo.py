"""The last checked model of each estimator, which serves for as long as nothing has changed.

It lives outside the estimator, so that inference leaves the attributes alone.
"""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fasthmm._model.model import Model
from fasthmm._typing import Array

_MOST_BYTES = 2**25  # Of parameters. Past this, a copy and its tables are not worth their memory.
_UNCHANGING = (type(None), bool, int, float, str, type, np.number, np.bool_)
_layout_of = attrgetter("shape", "dtype")


class _Memo(NamedTuple):
    identities: list[int]
    contents: list[Any]  # Held along with a model, so that no other object takes their identities.
    arrays: list[Array]  # Among the contents, which may have been edited in place.
    snapshot: list[Any]
    model: Model | None


_memos: dict[int, _Memo] = {}


def checked_once(owner: object, given: Model, check: Callable[[Model], Model]) -> Model:
    """`check(given)`, or the result of the last call if `given` is the same to the bit."""
    memo, contents = (
        _memos.get(id(owner)),
        given.start.contents() + given.transitions.contents() + given.emission.contents(),
    )
    identities = [*map(id, contents)]
    if memo is None:
        weakref.finalize(owner, _memos.pop, id(owner), None)
    if memo is None or memo.identities != identities:
        # Parameters that serve one call, as in an optimiser, would not repay a snapshot.
        _memos[id(owner)] = _Memo(identities, [], [], [], None)
        return check(given)
    _, _, arrays, snapshot, model = memo
    if model and model.n_states == given.n_states and _snapshot(arrays) == snapshot:
        return model
    model, arrays = check(given), [each for each in contents if not _is_unchanging(each)]
    if _can_watch(arrays, given):
        model = model.with_parts(part.lasting() for part in model.parts)
        _memos[id(owner)] = _Memo(identities, contents, arrays, _snapshot(arrays), model)
    return model


def _snapshot(arrays: list[Array]) -> list[Any]:
    return [*map(_layout_of, arrays), *map(np.ndarray.tobytes, arrays)]


def _is_unchanging(value: Any) -> bool:
    return isinstance(value, _UNCHANGING) or (
        type(value) is tuple and all(map(_is_unchanging, value))
    )


def _can_watch(changing: list[Any], given: Model) -> bool:
    """Whether they are all plain arrays, and no parameter lives anywhere else."""
    held = {id(None), *map(id, changing)}
    return (
        all(type(each) is np.ndarray and each.dtype.kind in "biuf" for each in changing)
        and sum(each.nbytes for each in changing) <= _MOST_BYTES
        and held.issuperset(map(id, given.values().values()))
    )
