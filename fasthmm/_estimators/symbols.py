"""`symbols_`: the labels behind the columns of a categorical family."""

from numbers import Integral
from typing import Any

import numpy as np

from fasthmm._data.symbols import label_array
from fasthmm._estimators.training import Training
from fasthmm.emissions.categorical import Categorical


class Symbols(Training):
    @property
    def symbols_(self) -> Any:
        """What each column of `emissionprob` stands for, but for a last, pooled column.

        Assign it to name the columns of a preset table, or None to go by number. For data of
        several columns it is a dict from each labelled column to its labels.
        """
        family, (columns, symbols) = self._emission(), self._input_schema()
        if not isinstance(family, Categorical):
            if not symbols:
                raise AttributeError("symbols_ exists only after a fit on labels")
            return {columns[at] if columns else at: own.copy() for at, own in symbols.items()}
        if symbols:
            return symbols[0].copy()
        if family.emissionprob is None:
            raise AttributeError("symbols_ exists only once emissionprob_ does")
        return np.arange(np.shape(family.emissionprob)[-1] - (family.min_count is not None))

    @symbols_.setter
    def symbols_(self, symbols: Any) -> None:
        if not isinstance(self._emission(), Categorical):
            raise ValueError("symbols_ can be set only where the emissions are Categorical")
        labels = {}
        if symbols is not None:
            items = np.array(list(symbols) if np.iterable(symbols) else symbols, object)
            if items.ndim != 1 or not 0 < len(items) == len(set(items)):
                raise ValueError(f"symbols_ must be a list of distinct labels, but is {symbols!r}")
            if not all(isinstance(item, Integral) and item == at for at, item in enumerate(items)):
                labels[0] = label_array(items.tolist())
        self._schema = self._schema._replace(symbols=labels)
