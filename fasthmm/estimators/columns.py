"""`n_features`, for families with a parameter for each column."""

import numpy as np

from fasthmm.estimators.training import Training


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
