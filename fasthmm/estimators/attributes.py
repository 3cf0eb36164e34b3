"""How an estimator's attributes become a `Model`, and the user's input `Observations`."""

import sys
from collections.abc import Set
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fasthmm import checks
from fasthmm.data import Schema, read_labels, read_weights
from fasthmm.emissions.base import Emission
from fasthmm.kernels.jit import Array
from fasthmm.model import Model
from fasthmm.observations import Observations
from fasthmm.transitions.constant import Transitions


def is_bag(X: Any) -> bool:
    bag = sys.modules.get("dask.bag")
    return bag is not None and isinstance(X, bag.Bag)


class Attributes(BaseEstimator):
    """Parameters are plain attributes, read and checked afresh by every call."""

    n_components: int
    startprob_prior: Any
    transmat_prior: Any
    params: str
    init_params: str
    random_state: Any
    n_jobs: int | None = None
    stationary = False

    _schema = Schema(None, {})  # The columns and symbols of the data at the last fit.

    def _keep_settings(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    def _emission(self) -> Emission:
        """The family with this estimator's settings and parameters, unchecked."""
        raise NotImplementedError

    def _transitions(self) -> Transitions:
        start, matrix = getattr(self, "startprob_", None), getattr(self, "transmat_", None)
        return Transitions(start, matrix, self.startprob_prior, self.transmat_prior)

    def _store(self, model: Model) -> None:
        for name, value in model.values().items():
            setattr(self, name + "_", value)

    def _unchecked_model(self) -> Model:
        n_states = checks.read_count(self.n_components, "n_components")
        return Model(n_states, self._transitions(), self._emission())

    def _model(self) -> Model:
        """The checked model, for inference."""
        model = self._unchecked_model()
        if unset := model.unset():
            names = ", ".join(name + "_" for name in unset)
            raise NotFittedError(f"this {type(self).__name__} lacks {names}: call fit, or set them")
        return model.checked()

    def __sklearn_is_fitted__(self) -> bool:
        return not self._unchecked_model().unset()

    def _named(self, model: Model, setting: str) -> Set[str]:
        """The parameters that the letters of `params` or `init_params` stand for."""
        letters = getattr(self, setting)
        if not hasattr(letters, "__contains__"):
            raise ValueError(f"{setting} must be a string of letters, but is {letters!r}")
        return {parameter.name for parameter in model.parameters() if parameter.letter in letters}

    def _read_covariates(self, covariates: Any, bounds: Array, *, learn: bool) -> Array | None:
        if covariates is not None:
            raise ValueError(f"{type(self).__name__} takes no covariates; fasthmm.HMM does")
        return None

    def _observe(
        self,
        model: Model,
        X: Any,
        lengths: Any,
        covariates: Any = None,
        *,
        states: Any = None,
        sample_weight: Any = None,
        learn: bool = False,
    ) -> Observations:
        """Read and check input. With `learn`, it may have new columns and symbols."""
        if is_bag(X):
            raise ValueError("only fit, score and predict take a Dask bag")
        emission = model.emission
        schema: Schema | None = self._schema
        if learn and (
            (self._schema.columns is None and not self._schema.symbols)
            or all(value is None for value in emission.values().values())
        ):
            schema = None
        data = emission.read(X, lengths, schema)
        emission.check_data(data)
        return Observations(
            data,
            labels=None if states is None else read_labels(states, data.bounds, model.n_states),
            weights=None
            if sample_weight is None
            else read_weights(sample_weight, data.n_sequences),
            covariates=self._read_covariates(covariates, data.bounds, learn=learn),
            n_lags=emission.n_lags,
            n_jobs=checks.read_n_jobs(self.n_jobs),
        )

    def _as_labels(self, values: Array) -> Array:
        """Sampled values, with the codes of labelled columns turned back into their labels."""
        if not self._schema.symbols:
            return values
        if values.shape[1] == 1:
            return _labels_of(values, self._schema.symbols[0])
        table = values.astype(object)
        for column, symbols in self._schema.symbols.items():
            table[:, column] = _labels_of(values[:, column], symbols)
        return table

    @property
    def feature_names_in_(self) -> Array:
        if self._schema.columns is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns")
        return np.array(self._schema.columns, object)


def _labels_of(codes: Array, symbols: Array) -> Array:
    """A code without a label, such as that of pooled rare symbols, comes out as None."""
    codes = codes.astype(np.int64)
    if codes.max(initial=0) >= len(symbols):
        symbols = np.append(symbols.astype(object), np.array([None]))
    return symbols.take(codes, mode="clip")
