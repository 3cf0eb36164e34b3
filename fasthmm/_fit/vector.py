"""A model's parameters as one flat vector, on which compiled code can work whatever the parts."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.blending import entries
from fasthmm._model.model import Model
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._typing import Array


class Layout:
    """Where each parameter lies in the vector, for models that have the shapes of `model`."""

    def __init__(self, model: Model) -> None:
        self.parameters, self._examples = model.parameters(), model.values()
        self.places: dict[str, slice] = {}
        self.size = 0
        for name, value in self._examples.items():
            self.places[name] = slice(self.size, self.size + value.size)
            self.size += value.size

    def write(self, model: Model, vector: Array) -> None:
        for name, value in model.values().items():
            recordable.assign(vector[self.places[name]], np.ravel(entries(value)))

    def read(self, vector: Array, like: Model) -> Model:
        """`like` with parameters that are views of `vector`."""
        values = {}
        for name, example in self._examples.items():
            if checks.is_sparse(example):
                values[name] = example.copy()
                values[name].data = vector[self.places[name]]
            else:
                values[name] = vector[self.places[name]].reshape(example.shape)
        return like.with_values(values)

    def blocks(self, parameter: Parameter) -> Iterable[tuple[int, int]]:
        """The begin and end of each distribution or covariance matrix in it, or of all of it."""
        place, value = self.places[parameter.name], self._examples[parameter.name]
        if checks.is_sparse(value):
            return pairwise((place.start + value.indptr).tolist())
        if parameter.domain not in ("simplex", "covariance"):
            return [(place.start, place.stop)]
        size = value.shape[-1] ** (1 if parameter.domain == "simplex" else 2)
        return pairwise(range(place.start, place.stop + 1, size))
