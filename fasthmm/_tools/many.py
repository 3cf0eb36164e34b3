"""Fit many models, side by side on the cores."""

from __future__ import annotations

import copy
import itertools
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from fasthmm._data import checks
from fasthmm._data.dataframes import frame_names, is_instance
from fasthmm._engine import threads
from fasthmm._fit.constrained import ConstrainedFit
from fasthmm._fit.fit import Fit
from fasthmm._model.observations import Observations, is_bag
from fasthmm._typing import Data
from fasthmm.base import BaseHMM, SpareStateWarning

Estimator = TypeVar("Estimator", bound=BaseHMM)

_LARGE = 2**16  # Rows times states, from which a fit is mostly outside Python.
_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class Task(NamedTuple):
    """An estimator to fit, and the arguments. `name` stands for it in a message."""

    name: str
    estimator: BaseHMM
    X: Any
    lengths: Any
    covariates: Any
    prepared: tuple[Fit, Observations] | None = None  # A fit that is ready, in place of those.


class Outcome(NamedTuple):
    task: Task  # Without its data.
    has_converged: bool
    has_spare_state: bool


def fit_many(
    model: Estimator, datasets: Iterable[Data], *, covariates: Iterable[Data] | None = None
) -> list[Estimator]:
    """Fit a copy of a model to each of many data sets, such as windows, subjects or replicates.

    Each result is what `copy.deepcopy(model).fit(X)` gives, whatever else is in the batch. The
    fits share `model.n_jobs` threads, and with `model.verbose` one progress bar counts them.

    Parameters
    ----------
    model : BaseHMM
        The estimator to copy, with its settings and any parameters that are set. It does not
        change.
    datasets : iterable
        The `X` of each fit, in any form that `fit` takes; a list of sequences stands for `lengths`.
        Their sizes may differ. An array is split along its first axis. A generator is read as the
        fits go on, so that only a few data sets are in memory at a time.
    covariates : iterable, optional
        The covariates of each data set.

    Returns
    -------
    list of BaseHMM
        The fitted copies, in the order of `datasets`.

    Examples
    --------
    >>> import fasthmm
    >>> windows = [[1, 0, 2, 21, 19, 20], [5, 4, 6, 5, 40, 42, 38]]
    >>> models = fasthmm.fit_many(fasthmm.PoissonHMM(2, random_state=0), windows)
    >>> [model.lambdas_.ravel().round().tolist() for model in models]
    [[1.0, 20.0], [5.0, 40.0]]
    """
    require_estimator(model)
    _require_items(datasets, "datasets")
    if covariates is not None:
        _require_items(covariates, "covariates")
    count = len(datasets) if isinstance(datasets, Sized) else None
    if isinstance(covariates, Sized) and count not in (None, len(covariates)):
        raise ValueError(f"there are {count} datasets, but covariates for {len(covariates)}")
    outcomes = fit_all(_tasks(model, datasets, covariates), count, model)
    warn_of_unconverged(outcomes)
    if spare := [outcome.task.name for outcome in outcomes if outcome.has_spare_state]:
        message = f"the data supports fewer states than n_components={model.n_components} in"
        warnings.warn(f"{message} {checks.listed(spare)}", SpareStateWarning, stacklevel=2)
    return [outcome.task.estimator for outcome in outcomes]  # type: ignore[misc]


def require_estimator(model: Any) -> None:
    if not isinstance(model, BaseHMM):
        raise ValueError(f"model must be one of fasthmm's estimators, but is {model!r}")


def _require_items(items: Any, name: str) -> None:
    """Refuse what iterates over something else than data sets: keys, names or characters."""
    is_table = frame_names(items) is not None and not isinstance(items, list | tuple)
    if is_table or is_bag(items) or isinstance(items, Mapping | str | bytes):
        raise ValueError(
            f"{name} must have one item for each fit, but is a {type(items).__name__}: "
            "pass a list of its parts"
        )
    if is_instance(items, "pandas.api.typing", "DataFrameGroupBy", "SeriesGroupBy"):
        raise ValueError(f"{name} is grouped: pass [group for _, group in {name}]")
    if not isinstance(items, Iterable):
        raise ValueError(f"{name} must have one item for each fit, but is {items!r}")


def _tasks(model: BaseHMM, datasets: Iterable[Any], covariates: Any) -> Iterator[Task]:
    lacking = object()
    own = itertools.repeat(None) if covariates is None else iter(covariates)
    for index, X in enumerate(datasets):
        if (its := next(own, lacking)) is lacking:
            raise ValueError(f"covariates has ended before datasets[{index}]")
        yield Task(f"datasets[{index}]", copied(model), X, None, its)
    if covariates is not None and next(own, lacking) is not lacking:
        raise ValueError("covariates has more items than datasets")


def copied(model: BaseHMM) -> BaseHMM:
    """`copy.deepcopy`, which would spend more time on the plain settings than a small fit takes."""
    twin = object.__new__(type(model))
    changing = {name: x for name, x in vars(model).items() if type(x) not in _IMMUTABLE}
    twin.__dict__ = vars(model) | copy.deepcopy(changing, {id(model): twin})
    return twin


def varied(fit: Fit, **changes: Any) -> Fit:
    """A copy of a fit that has not run, with other data, say."""
    twin = copy.copy(fit)
    vars(twin).update(changes)
    if isinstance(twin, ConstrainedFit):
        twin.plain = varied(twin.plain, **changes)
    return twin


def fit_all(tasks: Iterator[Task], count: int | None, like: BaseHMM) -> list[Outcome]:
    """Carry out `count` tasks, with the threads and the progress bar that `like` asks for.

    Of several errors the first task's is raised.
    """
    n_threads = threads.count_threads(checks.read_n_jobs(like.n_jobs))
    n_threads = n_threads if count is None else max(min(n_threads, count), 1)
    outcomes: dict[int, Outcome] = {}
    errors: dict[int, Exception] = {}
    turn, indices = threading.Lock(), itertools.count()

    def work(_: int, poll: threads.Poll) -> None:
        with threads.taking_turns(turn, poll):
            while not errors:
                index = next(indices)
                try:
                    if (task := next(tasks, None)) is None:
                        return
                    outcomes[index] = _carry_out(task, is_alone=n_threads == 1)
                except Exception as error:
                    errors[index] = error
                poll()
                bar.update()

    with tqdm(desc="fit", total=count, unit=" models", disable=not like.verbose) as bar:
        threads.run_tasks(work, n_threads, n_threads)
    if errors:
        raise errors[min(errors)]
    return [outcomes[index] for index in range(len(outcomes))]


def _carry_out(task: Task, *, is_alone: bool) -> Outcome:
    name, estimator = task.name, task.estimator
    monitor, n_jobs = estimator.monitor_, estimator.n_jobs
    is_verbose, monitor.verbose = monitor.verbose, False
    estimator.n_jobs = n_jobs if is_alone else 1
    try:
        with np.errstate(under="ignore"):
            fit = _fit(task)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    except Exception as error:
        error.add_note(f"in the fit to {name}")
        raise
    finally:
        monitor.verbose, estimator.n_jobs = is_verbose, n_jobs
    has_converged = fit is None or fit.has_converged
    task = task._replace(X=None, lengths=None, covariates=None, prepared=None)
    return Outcome(task, has_converged, fit is not None and fit.has_spare_state)


def _fit(task: Task) -> Fit | None:
    """`fit` without its warnings, unless a subclass has its own."""
    _, estimator, X, lengths, covariates, prepared = task
    if type(estimator).fit is not BaseHMM.fit:
        estimator.fit(X, lengths, **({} if covariates is None else {"covariates": covariates}))
        return None
    fit, observed = prepared or estimator._prepare(X, lengths, covariates)
    fit.monitor._reset()
    if isinstance(fit, Fit) and fit.source.n_rows * fit.template.n_states >= _LARGE:
        # NumPy's global generator must be drawn on in the order of the tasks.
        fit.random_state = checks.read_random_state(fit.random_state)
        model = threads.out_of_turn(fit.run)
    else:
        model = fit.run()
    estimator._keep(fit, model, observed)
    return fit


def warn_of_unconverged(outcomes: list[Outcome], stacklevel: int = 3) -> None:
    if late := [outcome.task for outcome in outcomes if not outcome.has_converged]:
        names, n_iter = checks.listed([task.name for task in late]), late[0].estimator.n_iter
        message = f"the fit had not converged after n_iter={n_iter} iterations for {names}"
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
