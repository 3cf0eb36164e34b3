"""Starts for fits in which known transitions or transcripts decide which state is which.

EM cannot swap two states. So a fit without that structure finds the states, and they are then
numbered to suit it.
"""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._fit.order import best_orders
from fasthmm._fit.search.assigned import likeliest_states
from fasthmm._fit.search.features import products
from fasthmm._fit.search.starts import Starts
from fasthmm._model.labels import as_mask
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart

_MOST_STATES, _RESTARTS, _MOST_TRIED, _MOST_KEPT = 16, 32, 20_000, 4
_LEAST_CHANCE = 1e-6  # Of what is ruled out, since a row's state may have been guessed wrong.
_MOST_ALIGNED = 300  # Numberings, each of which costs a pass.


def without_structure(starts: Starts, free: Set[str]) -> tuple[Model, Set[str]] | None:
    """The template and the free parameters of a free chain, if one is needed."""
    template, n_states = starts.template, starts.n_states
    is_open = starts.unset.issuperset(template.emission.values()) and starts.progress is None
    if not is_open or n_states > _MOST_STATES or template.transitions.support() is None:
        return None
    logs, is_staying = _log_chances(template, free), np.eye(n_states, dtype=bool)
    if not (np.ptp(logs[is_staying]) or np.ptp(logs[~is_staying])):
        return None
    start, chain = FreeStart(None).prepare(n_states, None), Constant().prepare(n_states, None)
    return Model(n_states, start, chain, template.emission), free | {"startprob", "transmat"}


def renumbered(starts: Starts, free: Set[str], shares: Array) -> list[Model]:
    """Starts from that chain's posteriors on the sample, under the numberings that suit best."""
    logs, n_states = _log_chances(starts.template, free), starts.n_states
    counts, votes = products(shares[:-1], shares[1:]), np.zeros((n_states, n_states))
    if len(firsts := starts.sample.data.bounds[1:-1]):
        counts -= products(shares[firsts - 1], shares[firsts])
    if starts.known is not None:
        votes = products(shares, as_mask(starts.known, n_states) * 1.0)

    def agreement(order: Array) -> float:
        return (counts[order][:, order] * logs).sum() - np.log(_LEAST_CHANCE) * votes[order].trace()

    orders = best_orders(agreement, n_states, _RESTARTS, _MOST_TRIED, starts.rng)[:_MOST_KEPT]
    return [starts.from_guess(shares.take(order, axis=1)) for order in orders]


def to_transcripts(starts: Starts, found: Model) -> Iterator[Model]:
    """Starts from the emissions of a fit without transcripts, numbered to suit them."""

    def numbered(order: Any) -> Model:
        return starts.neutral._replace(emission=found.emission.take_states(np.array(order)))

    def score(order: Array) -> float:
        return engine.score(starts.sample.problem(numbered(order))).sum()

    best = numbered(best_orders(score, starts.n_states, 2, _MOST_ALIGNED, starts.rng)[0])
    yield starts.from_guess(likeliest_states(best, starts.sample))
    if starts.unset.issuperset(best.emission.values()):  # It keeps the components that it found.
        yield best.constrained()


def _log_chances(template: Model, free: Set[str]) -> Array:
    """What is known of the transitions: their logs if they are held, and else only their zeros."""
    support, n_states = template.transitions.support(), template.n_states
    chances = support.toarray() if checks.is_sparse(support) else support
    if "transmat" in free or template.values().get("transmat") is None:
        chances = chances + np.eye(n_states) > 0
    return np.log(np.maximum(chances * 1.0, _LEAST_CHANCE))
