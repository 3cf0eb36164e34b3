"""What the estimators call when X is a bag."""

import copy
from functools import partial
from typing import Any

import numpy as np
from dask.bag import Bag

from fasthmm._data import Schema
from fasthmm._distributed.outcomes import relocated
from fasthmm._distributed.partitions import Partitions
from fasthmm._distributed.sequences import Excerpt, as_sequences, excerpts
from fasthmm._distributed.source import BagSource
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations, read_data
from fasthmm._typing import Array


def score(
    estimator: Any, X: Bag, lengths: Any, states: Any, transcripts: Any, covariates: Any
) -> float:
    _refuse(lengths=lengths, states=states, transcripts=transcripts, covariates=covariates)
    return Partitions.of(X).map("score", partial(_score, _for_workers(estimator))).reduce(sum)


def predict(
    estimator: Any, X: Bag, lengths: Any, states: Any, transcripts: Any, covariates: Any, out: Any
) -> Bag:
    """A lazy bag with the path of each sequence."""
    _refuse(lengths=lengths, states=states, transcripts=transcripts, covariates=covariates, out=out)
    return Partitions.of(X).map("predict", partial(_predict, _for_workers(estimator))).flatten()


def read(
    model: Model, X: Bag, schema: Schema | None, n_jobs: int | None, **others: Any
) -> tuple[BagSource, Observations]:
    """Check the bag and keep it on the workers. The second result stands in for it here."""
    _refuse(**others)
    items = Partitions.of(X).persist()
    observe = partial(_observe, model, _learn_schema(model, schema, items), n_jobs or 1)
    source = BagSource(items.map("read", observe).persist(), model.emission.n_stateless, n_jobs)
    return source, Observations(source.rows.representative(model))


def _refuse(**arguments: Any) -> None:
    reasons = {
        "lengths": "each of its items is a sequence",
        "out": "predict returns a lazy bag of paths",
    }
    for name, value in arguments.items():
        if value is not None:
            reason = reasons.get(name, "it holds observations alone. Pass X.compute() instead")
            raise ValueError(f"{name} must be None when X is a Dask bag: {reason}")


def _for_workers(estimator: Any) -> Any:
    """A copy that later edits do not reach. Unless asked otherwise, a task takes one thread."""
    estimator._model()  # Refuses invalid parameters here, and not in every task.
    reader = copy.copy(estimator)
    vars(reader).pop("_monitor", None)  # Records of training need not travel.
    reader._last_fit = reader._last_fit._replace(running=None)
    if reader.n_jobs is None:
        reader.n_jobs = 1
    return copy.deepcopy(reader)


def _learn_schema(model: Model, schema: Schema | None, items: Partitions) -> Schema:
    """The columns and symbols that a local fit would find, learnt from excerpts."""
    survey = partial(_survey, model)
    parts: list[Excerpt] = []
    n_before = 0
    for n_sequences, found in filter(None, items.map("survey", survey).gather()):
        parts += [part._replace(position=n_before + part.position) for part in found]
        n_before += n_sequences
    try:
        sequences = [part.values for part in parts]
        return read_data(model.emission, sequences, None, schema, 1).schema
    except ValueError as error:
        raise relocated(error, lambda i, row: (parts[i].position, parts[i].rows[row])) from None


def _survey(model: Model, items: list[Any]) -> tuple[int, list[Excerpt]]:
    return len(items), excerpts(items, model.emission)


def _observe(model: Model, schema: Schema, n_jobs: int, items: list[Any]) -> Observations:
    data = read_data(model.emission, as_sequences(items), None, schema, n_jobs)
    return Observations(data, n_lags=model.emission.n_stateless, n_jobs=n_jobs)


def _score(reader: Any, items: list[Any]) -> float:
    return copy.copy(reader).score(as_sequences(items))


def _predict(reader: Any, items: list[Any]) -> list[Array]:
    path = copy.copy(reader).predict(as_sequences(items))
    return np.split(path, np.cumsum(list(map(len, items[:-1])), dtype=np.int64))
