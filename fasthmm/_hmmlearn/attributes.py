"""The attributes that several estimators share, and that are computed or checked on access."""

import copy
from numbers import Integral
from typing import Any

import numpy as np

from fasthmm._data import Schema, checks
from fasthmm._data.named_columns import labels_in
from fasthmm._data.symbols import label_array
from fasthmm._typing import Array
from fasthmm.emissions._normal import covariance_types
from fasthmm.emissions.gaussian import Gaussian


def _get_width(self: Any) -> int:
    """The number of columns that the parameters describe."""
    if hasattr(self, self._widest_parameter):
        return np.shape(getattr(self, self._widest_parameter))[-1]
    return self._n_features


def _get_n_symbols(self: Any) -> int | None:
    """The size of the alphabet. A fit never changes the setting of that name."""
    if self._n_features is None and hasattr(self, "emissionprob_"):
        return np.shape(self.emissionprob_)[-1]
    return self._n_features


def _set_n_features(self: Any, n_features: int | None) -> None:
    self._n_features = n_features


def _get_covariance_type(self: Any) -> str:
    """The form of the covariances."""
    if "covariance_type" not in self.__dict__:
        raise AttributeError("covariance_type is not set")
    return self.__dict__["covariance_type"]


def _set_covariance_type(self: Any, kind: str) -> None:
    # With as many states as columns, "tied" and "diag" would misread each other's arrays.
    old = self.__dict__.get("covariance_type")
    shape = np.shape(self.__dict__.get("_covars_", ()))
    is_square = len(shape) == 2 and shape == (self.n_components,) * 2
    if is_square and old in ("tied", "diag") and kind != old:
        self._covars_ = self.covars_.copy()
    self.__dict__["covariance_type"] = kind


def _get_covars(self: Any) -> Array:
    """The `(K, D, D)` covariances. Unless "full" they are a read-only copy, so assign them."""
    if "_covars_" not in self.__dict__:
        raise AttributeError(f"this {type(self).__name__} lacks covars_: call fit, or set it")
    kind, compact = self.covariance_type, self._covars_
    if not isinstance(compact, np.ndarray):  # A frame, whose names decide its order.
        ordered = self._emission().by_name(self._last_fit.schema)[0].values()["covars"]
        compact = covariance_types.compacted(ordered, kind, self.n_components)
        compact.flags.writeable = False
    if kind == "full" or compact.ndim == 3:
        return compact
    size = self.n_features if kind == "spherical" else compact.shape[-1]
    matrices = covariance_types.as_matrices(compact, kind, self.n_components, size)
    matrices.flags.writeable = False
    return matrices


def _set_covars(self: Any, covars: Any) -> None:
    if covars is None:
        self.__dict__.pop("_covars_", None)
        return
    family = Gaussian(covars=covars, covariance_type=self.covariance_type)
    n_states = checks.read_count(self.n_components, "n_components")
    if labels_in(covars):
        family.by_name(Schema(None, {}))[0].checked(n_states)
        self._covars_ = copy.deepcopy(covars)
    else:
        self._covars_ = family.checked(n_states).covars.copy()


def _delete_covars(self: Any) -> None:
    del self._covars_


def _get_symbols(self: Any) -> Any:
    """What each column of `emissionprob_` stands for, but for a last, pooled column.

    Assign it to name the columns of a preset table, or None to go by number. For data of
    several columns it is a dict from each labelled column to its labels.
    """
    family, (columns, symbols) = self._emission(), self._input_schema()
    if (n_named := family.n_named_symbols()) is None:
        if not symbols:
            raise AttributeError("symbols_ exists only after a fit on labels")
        return {columns[at] if columns else at: own.copy() for at, own in symbols.items()}
    if symbols:
        return symbols[0].copy()
    if not n_named:
        raise AttributeError("symbols_ exists only once emissionprob_ does")
    return np.arange(n_named)


def _set_symbols(self: Any, symbols: Any) -> None:
    if self._emission().n_named_symbols() is None:
        raise ValueError("symbols_ can be set only where the emissions are Categorical")
    labels = {}
    if symbols is not None:
        items = np.array(list(symbols) if np.iterable(symbols) else symbols, object)
        if items.ndim != 1 or not 0 < len(items) == len(set(items)):
            raise ValueError(f"symbols_ must be a list of distinct labels, but is {symbols!r}")
        if not all(isinstance(item, Integral) and item == at for at, item in enumerate(items)):
            labels[0] = label_array(items.tolist())
    self._last_fit = self._last_fit._replace(schema=self._last_fit.schema._replace(symbols=labels))


width: Any = property(_get_width, _set_n_features)
n_symbols: Any = property(_get_n_symbols, _set_n_features)
covariance_type: Any = property(_get_covariance_type, _set_covariance_type)
covars: Any = property(_get_covars, _set_covars, _delete_covars)  # Kept in the compact shape.
symbols: Any = property(_get_symbols, _set_symbols)


def with_given_n_symbols(estimator: Any, params: dict[str, Any]) -> dict[str, Any]:
    """`get_params`, in which `n_features` is as it was set and not as it reads."""
    return params | {"n_features": estimator._n_features} if "n_features" in params else params
