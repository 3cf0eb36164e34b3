"""The order in which interchangeable states come out."""

import itertools
from collections.abc import Callable

import numpy as np

from fasthmm._data import checks
from fasthmm._model.model import Model
from fasthmm._typing import Array

_ROUNDING = 1e-13
_MOST_PERMUTED = 4  # States, up to which every order is tried.


def in_order(model: Model, template: Model) -> Model:
    """`model` with its states by rising mean, unless `template` tells them apart."""
    if model.n_states == 1 or not is_symmetric(template):
        return model
    return model.take_states(order_by_mean(model))


def order_by_mean(model: Model) -> Array:
    try:
        keys = model.emission.typical_mean().reshape(model.n_states, -1)
    except (NotImplementedError, ValueError):  # A user's family need not have a mean.
        keys = np.zeros((model.n_states, 1))
    keys = keys[:, np.ptp(keys, axis=0) > _ROUNDING * abs(keys).max(axis=0)]
    # States with one mean, as when the means are fixed, go by their parameters.
    values = model.emission.values()
    for name, _, _, axes in model.emission.parameters():
        if axes == (0,):
            keys = np.hstack([keys, values[name].reshape(model.n_states, -1)[:, :1]])
    return np.lexsort(keys.T[::-1]) if keys.size else np.arange(model.n_states)


def best_orders(
    score: Callable[[Array], float],
    n_states: int,
    n_restarts: int,
    most_tried: int,
    rng: np.random.Generator,
) -> list[tuple[int, ...]]:
    """Orders of the states by falling `score`: all of them, or those that climbs by swaps met."""
    scores: dict[tuple[int, ...], float] = {}

    def scored(order: tuple[int, ...]) -> float:
        if order not in scores and len(scores) < most_tried:
            scores[order] = score(np.array(order))
        return scores.get(order, -np.inf)

    if n_states <= _MOST_PERMUTED:
        return sorted(itertools.permutations(range(n_states)), key=scored, reverse=True)
    for _ in range(n_restarts):
        order, last = tuple(rng.permutation(n_states).tolist()), None
        while order != last and len(scores) < most_tried:
            last = order
            for pair in itertools.combinations(range(n_states), 2):
                order = max(order, swapped(order, *pair), key=scored)
    return sorted(scores, key=scored, reverse=True)


def swapped(order: tuple[int, ...], i: int, j: int) -> tuple[int, ...]:
    return tuple(order[j if at == i else i if at == j else at] for at in range(len(order)))


def is_symmetric(template: Model) -> bool:
    """Whether no preset and no setting would change if the states were renamed."""
    values, n_states = template.values(), template.n_states
    # A swap and a rotation generate every permutation.
    renamings = [1, 0, *range(2, n_states)], [n_states - 1, *range(n_states - 1)]
    for name, _, _, axes in template.parameters():
        if values[name] is None:
            continue
        if checks.is_sparse(values[name]):
            return False
        for renaming in renamings:
            renamed = values[name]
            for axis in axes:
                renamed = renamed.take(renaming, axis)
            if not np.array_equal(renamed, values[name]):
                return False
    return template.states_are_alike()
