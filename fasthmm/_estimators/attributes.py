"""How an estimator's attributes become a `Model`, and the user's input `Observations`."""

import logging
import sys
from collections.abc import Collection, Mapping, Set
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from fasthmm._data import Schema, checks, read_labels, read_weights
from fasthmm._estimators.memo import checked_once
from fasthmm._estimators.named_columns import by_name
from fasthmm._fit.online import Running
from fasthmm._fit.unseen import Masks
from fasthmm._model.chain import Start, Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.logit import Logit
from fasthmm.transitions.start import FreeStart, StationaryStart

_log = logging.getLogger("fasthmm")


def is_bag(X: Any) -> bool:
    return "dask.bag" in sys.modules and isinstance(X, sys.modules["dask.bag"].Bag)


def refuse_bag(X: Any) -> None:
    if is_bag(X):
        raise ValueError("only fit, score and predict take a Dask bag")


class Attributes(BaseEstimator):
    """Parameters are plain attributes, which every call reads afresh."""

    n_components: int
    startprob_prior: Any
    transmat_prior: Any
    params: str
    init_params: str
    random_state: Any
    n_jobs: int | None = None
    stationary = False

    _schema = Schema(None, {})  # The columns and symbols of the data at the last fit.
    _tied_start: Array | None = None  # The `startprob_` that a stationary fit left.
    _max_jump: int | None = None  # Set by `left_to_right`.
    _running: Running | None = None  # What the last fit or online step left.

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        if self._max_jump is not None:
            clone._max_jump = self._max_jump
        return clone

    def _keep_settings(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    def _emission(self) -> Emission:
        """The family with this estimator's settings and parameters, unchecked."""
        raise NotImplementedError

    def _start(self) -> Start:
        if self.stationary not in (False, True):
            raise ValueError(f"stationary must be True or False, but is {self.stationary!r}")
        if self.stationary:
            return StationaryStart(self.startprob_prior)
        startprob = getattr(self, "startprob_", None)
        return FreeStart(startprob, self.startprob_prior, self._max_jump is not None)

    def _transitions(self) -> Transitions:
        return Constant(getattr(self, "transmat_", None), self.transmat_prior, self._max_jump)

    def _prepared(self, model: Model, data: Any, covariates: Array | None) -> Model:
        if self.stationary and self._max_jump is not None:
            raise ValueError(
                "stationary=True does not suit a left-to-right model, which would start in its "
                "last state and stay there"
            )
        if covariates is not None:
            model = model._replace(transitions=Logit.of(model.transitions).checked(model.n_states))
        return model.prepare(data, covariates)

    def _long_run_shares(self, covariates: Array | None) -> Array:
        n_states = checks.read_count(self.n_components, "n_components")
        start, transitions = self._start().checked(n_states), self._transitions().checked(n_states)
        if (values := transitions.values())["transmat"] is None:
            self._model()  # Says what is missing.
        return start.long_run_shares(transitions, self._unseen(values).get("transmat"), covariates)

    def _store(self, model: Model) -> None:
        self._store_chain(model)
        for name, value in model.emission.values().items():
            setattr(self, name + "_", value)

    def _store_chain(self, model: Model) -> None:
        attributes = {"startprob": model.start_weights()} | model.transitions.attributes()
        for name, value in attributes.items():
            setattr(self, name + "_", value)
        if self.stationary:
            self._tied_start = attributes["startprob"].copy()

    def _check_tied_start(self, model: Model, *, overwriting: bool = False) -> None:
        """A stationary model has no use for a `startprob_` of the user's own, so it says so."""
        if (given := getattr(self, "startprob_", None)) is None:
            return
        given = checks.as_floats(given, "startprob_")
        if self._tied_start is not None and np.array_equal(given, self._tied_start):
            return
        if model.values()["transmat"] is not None:
            tied = model.start_weights()
            if given.shape == tied.shape and np.allclose(given, tied, rtol=0, atol=1e-8):
                return
        if not overwriting:
            raise ValueError(
                f"startprob_ was set to {given}, but with stationary=True the start follows from "
                "transmat_. Delete startprob_, or set stationary=False"
            )
        _log.warning("startprob_ is set, but will be overwritten: the model is stationary")

    def _unchecked_model(self) -> Model:
        n_states = checks.read_count(self.n_components, "n_components")
        return Model(n_states, self._start(), self._transitions(), self._emission())

    def _model(self) -> Model:
        """The checked model, for inference."""
        model = checked_once(self, self._unchecked_model(), self._complete_and_checked)
        if self.stationary:
            self._check_tied_start(model)
        return model

    def _complete_and_checked(self, model: Model) -> Model:
        model = model.structured()
        if unset := model.unset():
            names = ", ".join(name + "_" for name in unset)
            raise NotFittedError(f"this {type(self).__name__} lacks {names}: call fit, or set them")
        emission = by_name(model.emission, self._schema)[0]
        return model._replace(emission=emission).checked()

    def _input_schema(self) -> Schema:
        """The columns and symbols of the last fit or, failing that, of frames among parameters."""
        return by_name(self._emission(), self._schema)[1]

    def __sklearn_is_fitted__(self) -> bool:
        return not self._unchecked_model().structured().unset()

    def _unseen(self, values: Mapping[str, Any]) -> Masks:
        """The entries of checked parameters that are near zero because a fit saw no such event."""
        return {} if self._running is None else self._running.unseen_in(values)

    def _named(self, model: Model | Emission, setting: str) -> Set[str]:
        """The parameters that the letters of `params` or `init_params` stand for."""
        letters = getattr(self, setting)
        if type(letters) is not str and not (
            isinstance(letters, Collection) and all(len(str(each)) == 1 for each in letters)
        ):
            raise ValueError(f"{setting} must be a string of letters, but is {letters!r}")
        return {parameter.name for parameter in model.parameters() if parameter.letter in letters}

    def _read_covariates(
        self, covariates: Any, bounds: Array, *, learn: bool, continuing: bool = False
    ) -> Array | None:
        """With `continuing`, the rows follow earlier ones, so that the first is used too."""
        if covariates is not None:
            raise ValueError(f"{type(self).__name__} takes no covariates; fasthmm.HMM does")
        return None

    def _is_bound_to_schema(self, emission: Emission) -> bool:
        """Whether parameters that a fit keeps refer to the last fit's columns or symbols."""
        has_names = self._schema.columns is not None or bool(self._schema.symbols)
        return has_names and any(value is not None for value in emission.values().values())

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
        refuse_bag(X)
        emission = model.emission
        if learn and self.stationary:
            self._check_tied_start(model, overwriting="s" in self.init_params)
        afresh = learn and not self._is_bound_to_schema(emission)
        n_jobs = checks.read_n_jobs(self.n_jobs)
        # Only a model of plain arrays lasts, and names say nothing of an array's numbers.
        is_settled = learn or emission._derived is not None or _is_numbers(X, emission)
        schema = self._schema if is_settled else self._input_schema()
        data = emission.read(X, lengths, None if afresh else schema, n_jobs)
        if data.schema.symbols and not emission.takes_labels:
            data.refuse_stray_text()
        emission.check_data(data)
        return Observations(
            data,
            None if states is None else read_labels(states, data.bounds, model.n_states),
            None if sample_weight is None else read_weights(sample_weight, data.n_sequences),
            self._read_covariates(covariates, data.bounds, learn=learn),
            emission.n_lags,
            n_jobs,
        )

    def _as_labels(self, values: Array) -> Array:
        """Sampled values, with the codes of labelled columns turned back into their labels."""
        if not (labels := self._input_schema().symbols):
            return values
        if values.shape[1] == 1:
            return _labels_of(values, labels[0])
        table = values.astype(object)
        for column, symbols in labels.items():
            table[:, column] = _labels_of(values[:, column], symbols)
        return table

    @property
    def feature_names_in_(self) -> Array:
        if self._schema.columns is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns")
        return np.array(self._schema.columns, object)


def _is_numbers(X: Any, emission: Emission) -> bool:
    return type(X) is np.ndarray and not (X.dtype.names or emission.takes_labels)


def _labels_of(codes: Array, symbols: Array) -> Array:
    """A code without a label, such as that of pooled rare symbols, comes out as None."""
    codes = codes.astype(np.int64)
    if codes.max(initial=0) >= len(symbols):
        symbols = np.append(symbols.astype(object), np.array([None]))
    return symbols.take(codes, mode="clip")
