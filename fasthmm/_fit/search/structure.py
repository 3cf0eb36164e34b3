"""Starts for a chain with impossible transitions, in which it matters which state is which.

EM cannot swap two states. So a chain without zeros finds the states, and they are then numbered so
that few of the transitions between them are impossible.
"""

from collections.abc import Set

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.order import best_orders
from fasthmm._fit.search.features import products
from fasthmm._fit.search.starts import Starts
from fasthmm._model.labels import as_mask
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart

_MOST_STATES, _RESTARTS, _MOST_TRIED, _MOST_KEPT = 16, 32, 20_000, 4


def without_zeros(starts: Starts, free: Set[str]) -> tuple[Model, Set[str]] | None:
    """The template and the free parameters of that chain, if it is needed."""
    template, n_states = starts.template, starts.n_states
    is_open = starts.unset.issuperset(template.emission.values()) and starts.progress is None
    if not is_open or n_states > _MOST_STATES or _possible(template).all():
        return None
    start, chain = FreeStart(None).prepare(n_states, None), Constant().prepare(n_states, None)
    return Model(n_states, start, chain, template.emission), free | {"startprob", "transmat"}


def renumbered(starts: Starts, posteriors: Array) -> list[Model]:
    """Starts from that chain's `posteriors` on the sample, under the numberings that suit best."""
    possible, n_states = _possible(starts.template), starts.n_states
    counts, votes = products(posteriors[:-1], posteriors[1:]), np.zeros((n_states, n_states))
    if len(firsts := starts.sample.data.bounds[1:-1]):
        counts -= products(posteriors[firsts - 1], posteriors[firsts])
    if starts.known is not None:
        votes = products(posteriors, as_mask(starts.known, n_states) * 1.0)

    def agreement(order: Array) -> float:
        return counts[order][:, order][possible].sum() + votes[order].trace()

    orders = best_orders(agreement, n_states, _RESTARTS, _MOST_TRIED, starts.rng)[:_MOST_KEPT]
    return [starts.from_guess(posteriors.take(order, axis=1)) for order in orders]


def _possible(template: Model) -> Array:
    """The transitions that are not ruled out, and staying."""
    support, n_states = template.transitions.support(), template.n_states
    if support is None:
        return np.ones((n_states, n_states), bool)
    return (support.toarray() if checks.is_sparse(support) else support) + np.eye(n_states) > 0
