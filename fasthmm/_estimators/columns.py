"""`n_features`, for families with a parameter for each column."""

from typing import Any

import numpy as np

from fasthmm._data.tables import is_instance
from fasthmm._estimators.training import Training


def as_rows(value: Any) -> Any:
    """The table of a model with one state, which may be given as its row. Labels are kept."""
    if np.ndim(value) >= 2:
        return value
    return [value] if is_instance(value, "pandas", "Series") else np.atleast_2d(value)


class Columns(Training):
    """`n_features` reads as the width of the data that the parameters describe."""

    _widest_parameter = "means_"

    @property
    def n_features(self) -> int:
        if hasattr(self, self._widest_parameter):
            return np.shape(getattr(self, self._widest_parameter))[-1]
        return self._n_features

    @n_features.setter
    def n_features(self, n_features: int) -> None:
        self._n_features = n_features
