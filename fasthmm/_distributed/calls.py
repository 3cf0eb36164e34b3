"""What the estimators call when X is a bag."""

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.bag import Bag

from fasthmm._data import Schema, checks
from fasthmm._distributed.outcomes import relocated
from fasthmm._distributed.partitions import Partitions
from fasthmm._distributed.sequences import Excerpt, as_sequences, excerpts
from fasthmm._distributed.source import BagSource
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

if TYPE_CHECKING:
    from fasthmm._estimators.attributes import Attributes
    from fasthmm._estimators.decoding import Decoding


def score(estimator: "Decoding", X: Bag, lengths: Any, covariates: Any) -> float:
    _refuse(lengths=lengths, covariates=covariates)
    estimator._model()
    return Partitions.of(X).map("score", partial(_score, _for_workers(estimator))).reduce(sum)


def predict(estimator: "Decoding", X: Bag, lengths: Any, covariates: Any, out: Any) -> Bag:
    """A lazy bag with the path of each sequence."""
    _refuse(lengths=lengths, covariates=covariates, out=out)
    estimator._model()
    return Partitions.of(X).map("predict", partial(_predict, _for_workers(estimator))).flatten()


def read(
    estimator: "Attributes", model: Model, X: Bag, lengths: Any, covariates: Any, **known: Any
) -> tuple[BagSource, Observations]:
    """Check the bag and keep it on the workers. The second result stands in for it here."""
    _refuse(lengths=lengths, covariates=covariates, **known)
    items, reader = Partitions.of(X).persist(), _for_workers(estimator)
    reader._schema = _learn_schema(estimator, model, items)
    vars(reader).pop("transition_coefs_", None)  # An earlier fit's would ask for covariates.
    shards = items.map("read", partial(_observe, reader, model)).persist()
    source = BagSource(shards, model.emission.n_lags, checks.read_n_jobs(estimator.n_jobs))
    return source, Observations(source.rows.stand_in(model))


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
    reader = copy.copy(estimator)
    for name in ("_monitor", "_running"):  # Records of training, which need not travel.
        vars(reader).pop(name, None)
    if reader.n_jobs is None:
        reader.n_jobs = 1
    return copy.deepcopy(reader)


def _learn_schema(estimator: "Attributes", model: Model, items: Partitions) -> Schema:
    """The columns and symbols that a local fit would find, learnt from excerpts."""
    survey = partial(_survey, model)
    parts: list[Excerpt] = []
    n_before = 0
    for n_sequences, found in filter(None, items.map("survey", survey).gather()):
        parts += [part._replace(position=n_before + part.position) for part in found]
        n_before += n_sequences
    try:
        sequences = [part.values for part in parts]
        return estimator._observe(model, sequences, None, learn=True).data.schema
    except ValueError as error:
        raise relocated(error, lambda i, row: (parts[i].position, parts[i].rows[row])) from None


def _survey(model: Model, items: list[Any]) -> tuple[int, list[Excerpt]]:
    return len(items), excerpts(items, model.emission)


def _observe(reader: "Attributes", model: Model, items: list[Any]) -> Observations:
    return reader._observe(model, as_sequences(items), None)


def _score(reader: "Decoding", items: list[Any]) -> float:
    return copy.copy(reader).score(as_sequences(items))


def _predict(reader: "Decoding", items: list[Any]) -> list[Array]:
    path = copy.copy(reader).predict(as_sequences(items))
    return np.split(path, np.cumsum(list(map(len, items[:-1])), dtype=np.int64))
