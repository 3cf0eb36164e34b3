"""Choose the number of states."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._data.groups import takes_groups
from fasthmm._docstrings import shared_parameters
from fasthmm._fit.fit import Fit
from fasthmm._fit.search.starts import Starts, hedged
from fasthmm._model.observations import Observations, refuse_bag
from fasthmm._tools.many import Task, fit_all, require_estimator, varied, warn_of_unconverged
from fasthmm._typing import Array, ArrayLike, Data
from fasthmm.base import BaseHMM

_CRITERIA = ("bic", "aic", "heldout")
_LEAST_SEQUENCES = 2  # For each fold, if folds are to be made of whole sequences.
_STRETCHES = 4  # That each fold gets of a sequence otherwise, so that it sees every regime.
_INITIAL_ROWS = 8192
_LEAST_ROWS = 2  # Of a stretch, besides those that are conditioned on.


class Selection(NamedTuple):
    """The result of `select_n_components`.

    Attributes
    ----------
    model : BaseHMM
        The chosen model, fitted to all the data.
    table : dict of ndarray
        For each candidate its "n_components", "log_likelihood", "n_parameters", "aic" and "bic",
        and "heldout" under that criterion. A data frame can be made from it.
    criterion : str
        The column of `table` that decided.

    Examples
    --------
    >>> import fasthmm
    >>> X = [1, 0, 2, 1, 21, 19, 22, 18]
    >>> result = fasthmm.select_n_components(fasthmm.PoissonHMM(), X, candidates=[1, 2])
    >>> result.table["n_parameters"]
    array([1, 5])
    """

    model: BaseHMM
    table: dict[str, Array]
    criterion: str


Selection.__module__ = "fasthmm"


@shared_parameters
@takes_groups()
def select_n_components(
    model: BaseHMM,
    X: Data,
    lengths: ArrayLike | None = None,
    *,
    groups: Data | str | None = None,
    candidates: Iterable[int],
    criterion: str = "bic",
    n_folds: int = 3,
    covariates: Data | None = None,
) -> Selection:
    """Fit a clone of a model with each of several numbers of states, and pick the best.

    Parameters
    ----------
    model : BaseHMM
        The estimator to clone. It does not change.
    X, lengths, groups
    candidates : iterable of int
        The numbers of states to try. A tie goes to the fewest.
    criterion : {"bic", "aic", "heldout"}
        "bic" and "aic" take the lowest value. "heldout" takes the highest log-likelihood of data
        that a fit has not seen, summed over the folds.
    n_folds : int
        The number of folds for "heldout".
    covariates

    Returns
    -------
    Selection
        The chosen model, and a table of all candidates.

    Examples
    --------
    >>> import fasthmm
    >>> X = [1, 0, 2, 1, 21, 19, 22, 18]
    >>> model = fasthmm.PoissonHMM(random_state=0)
    >>> fasthmm.select_n_components(model, X, candidates=[1, 2, 3]).model.n_components
    2
    """
    require_estimator(model)
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be 'bic', 'aic' or 'heldout', but is {criterion!r}")
    refuse_bag(X)
    sizes = _read_candidates(candidates)
    n_folds = checks.read_count(n_folds, "n_folds", 2)
    rows, best, least = [], None, np.inf
    clones = [clone(model).set_params(n_components=size) for size in sizes]
    tasks = (Task(f"n_components={c.n_components}", c, X, lengths, covariates) for c in clones)
    warn_of_unconverged(fit_all(tasks, len(sizes), model), stacklevel=4)
    for size, fitted in zip(sizes, clones, strict=True):
        row = {
            "n_components": size,
            "log_likelihood": fitted.score(X, lengths, covariates=covariates),
            "n_parameters": fitted.n_parameters(),
            "aic": fitted.aic(X, lengths, covariates=covariates),
            "bic": fitted.bic(X, lengths, covariates=covariates),
        }
        if criterion == "heldout":
            row["heldout"] = _cross_validated(clone(fitted), X, lengths, covariates, n_folds)
        loss = -row["heldout"] if criterion == "heldout" else row[criterion]
        if best is None or loss < least:
            best, least = fitted, loss
        rows.append(row)
    assert best is not None
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return Selection(best, table, criterion)


def _read_candidates(candidates: Any) -> list[int]:
    if not isinstance(candidates, Iterable):
        raise ValueError(f"candidates must be numbers of states, such as [2, 3]: {candidates!r}")
    sizes = {checks.read_count(size, f"candidates[{i}]") for i, size in enumerate(candidates)}
    if not sizes:
        raise ValueError("candidates is empty")
    return sorted(sizes)


def _cross_validated(estimator: Any, X: Any, lengths: Any, covariates: Any, n_folds: int) -> float:
    """The log-likelihood of each fold under a fit to the others, in all."""
    # Prepared on all the data, so that every fold has the same symbols and variance floor.
    whole, observed = estimator._prepare(X, lengths, covariates)
    if not isinstance(whole, Fit):
        raise ValueError("criterion='heldout' does not suit a model that overrides hooks")
    starts, stops = _stretches(observed, n_folds)
    folds, total = np.arange(len(starts)) % n_folds, 0.0
    for fold in range(n_folds):
        training, held = (
            observed.take_ranges(starts[chosen], stops[chosen])
            for chosen in (folds != fold, folds == fold)
        )
        whole.monitor._reset()
        model = varied(whole, source=training).run()
        # One event that the other folds lack must not make every candidate's score -inf.
        rng = checks.read_random_state(whole.random_state)
        neutral = Starts(whole.template, training.sample(_INITIAL_ROWS, rng), rng).neutral
        estimator._keep(whole, hedged(model, neutral, whole.free, training.n_rows), observed)
        total += held.total(held.by_sequence(engine.score(held.problem(estimator._model()))))
    return total


def _stretches(observed: Observations, n_folds: int) -> tuple[Array, Array]:
    """Where the parts that are dealt to the folds begin and end: whole sequences, if many."""
    lengths = observed.data.lengths
    counts = np.ones(len(lengths), np.int64)
    if len(lengths) < _LEAST_SEQUENCES * n_folds:
        counts = (lengths // (observed.n_lags + _LEAST_ROWS)).clip(1, _STRETCHES * n_folds)
    if counts.sum() < n_folds:
        raise ValueError(f"X has {observed.n_rows} rows, which is too few for n_folds={n_folds}")
    return observed.cut_into(counts)
