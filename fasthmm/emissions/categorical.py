"""One symbol a step, from a finite alphabet."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, Schema, checks
from fasthmm._data.named_columns import Names, ordered, own_order
from fasthmm._data.symbols import label_array
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model import discrete
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter, derived
from fasthmm._simd import recordable
from fasthmm._typing import Array, Values
from fasthmm.emissions import _alphabet as alphabet
from fasthmm.emissions._symbols import SymbolLikelihoods, SymbolTables

_PARAMETERS = (Parameter("emissionprob", "e", "simplex"),)
_LARGEST_UNASKED_ALPHABET = 2**22


@dataclass(eq=False)
class Categorical(Emission):
    """One symbol a step, as a whole number from 0 up or as a label.

    Parameters
    ----------
    emissionprob : array-like of shape (K, M), optional
        The probability that each state emits each symbol. Each row sums to 1.
    n_symbols : int, optional
        M. By default the alphabet is as large as the data shows.
    emissionprob_prior : float or array-like of shape (K, M), default 1
        A Dirichlet prior on each row, of which a fit takes the posterior mode.
    min_count : int, optional
        Symbols that a fit sees fewer times share one last column with those that it never sees.
    unknown_symbols : {"error", "missing"}, default "error"
        What a symbol is that the fit never saw, if there is no `min_count`.

    Examples
    --------
    >>> from fasthmm.emissions import Categorical
    >>> model = fasthmm.HMM(2, Categorical()).fit([0, 1, 2, 2], states=[0, 0, 1, 1])
    >>> model.emission_.emissionprob
    array([[0.5, 0.5, 0. ],
           [0. , 0. , 1. ]])
    """

    emissionprob: Values = None
    n_symbols: int | None = None
    emissionprob_prior: Values = 1.0
    min_count: int | None = field(default=None, kw_only=True)
    unknown_symbols: str = field(default="error", kw_only=True)

    discrete = takes_labels = is_recordable = True
    _prior: Array = field(init=False, repr=False)
    _n_seen: int = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def checked(self, n_states: int) -> Self:
        family = super().checked(n_states)
        if self.n_symbols is not None:
            checks.read_count(self.n_symbols, "n_features")
        if self.min_count is not None:
            checks.read_count(self.min_count, "min_count")
        allowed = ("error", "missing") if self.min_count is None else ("error",)
        if self.unknown_symbols not in allowed:
            raise ValueError(
                "unknown_symbols must be 'error' or, without min_count, 'missing', "
                f"but is {self.unknown_symbols!r}"
            )
        if (table := family.emissionprob) is not None:
            shape = (n_states, self.n_symbols or table.shape[-1])
            checks.require_shape(table, "emissionprob_", shape, "(n_components, n_features)")
        return family

    def n_columns(self) -> int:
        return 1

    @property
    def reads_own_symbols(self) -> bool:  # type: ignore[override]
        return self.min_count is not None or self.unknown_symbols != "error"

    def read(self, X: Any, lengths: Any, schema: Schema | None, n_jobs: int | None = 1) -> Dataset:
        if self.min_count is not None:
            n_preset = None if self.emissionprob is None else self._alphabet_size()
            return alphabet.read_pooled(X, lengths, schema, self.min_count, n_preset)
        if self.unknown_symbols == "missing":
            return alphabet.read_known(X, lengths, schema, self.emissionprob, self._alphabet_size())
        return alphabet.read_symbols(X, lengths, schema=schema, n_jobs=n_jobs)

    def _alphabet_size(self) -> int | None:
        return self.n_symbols if self.emissionprob is None else self.emissionprob.shape[1]

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        size = self._alphabet_size()
        if size is None:
            limit = max(_LARGEST_UNASKED_ALPHABET, data.n_rows)
            data.require_counts(limit, f"symbols from 0 to {limit - 1} (more need n_features)")
            return
        if data.schema.symbols:
            alphabet.require_size(data.schema, size, pooled=self.min_count is not None)
        data.require_counts(size, f"symbols from 0 to {size - 1}")

    def prepare(self, n_states: int, data: Dataset) -> Self:
        n_named = len(data.schema.symbols.get(0, ())) + (self.min_count is not None)
        size = self._alphabet_size() or max(n_named, int(max(data.high, 0)) + 1)
        what = f"emissionprob_ for {n_states:,} states and {size:,} symbols"
        checks.require_room(n_states * size, what, "Pool the rare symbols.")
        prior = discrete.read_prior(self.emissionprob_prior, "emissionprob_prior", (n_states, size))
        return self.replace(_prior=prior, _n_seen=size)

    def states_are_alike(self) -> bool:
        return self._prior.size == 1 or not np.ptp(self._prior.reshape(-1, self._n_seen), 0).any()

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        symbols = data.values[data.values >= 0].astype(np.int64)
        counts = np.bincount(symbols, minlength=self._n_seen) + 0.5  # A zero would stay zero.
        return self.replace(emissionprob=np.tile(counts / counts.sum(), (n_states, 1)))

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return SymbolLikelihoods(self._tables(), data.values)

    @derived
    def _tables(self) -> SymbolTables:
        return SymbolTables(self.emissionprob)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "emissionprob" not in free:
            return self
        counts = recordable.rearranged(sums["symbols"], lambda each: each[:-1].T)
        return self.replace(emissionprob=discrete.estimate(self.emissionprob, counts, self._prior))

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        counts = np.ascontiguousarray(sums["symbols"][:-1].T)
        value, slopes = discrete.q_function(self.emissionprob, counts, self._prior)
        return value, {"emissionprob": slopes}

    def embed(self, data: Dataset) -> Array:
        """Indicators of the commonest symbols."""
        symbols, counts = np.unique(data.values[data.values >= 0], return_counts=True)
        indicators = data.values == symbols[np.argsort(-counts, kind="stable")[:32]]
        return np.where(data.values >= 0, indicators, np.nan)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        return discrete.draw(self.emissionprob, states, rng)[:, None]

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        return {"obs": sums["symbols"][:-1].T.copy()}

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        return sums | {"symbols": np.vstack([np.transpose(named["obs"]), sums["symbols"][-1]])}

    def _match_frames(self, labels: dict[str, Names], schema: Schema) -> tuple[Self, Schema]:
        """The column of pooled symbols is the last, whatever it is called."""
        if "emissionprob" not in labels:
            return super()._match_frames(labels, schema)
        n_named = len(labels["emissionprob"]) - (self.min_count is not None)
        if 0 not in schema.symbols and (own := own_order(labels["emissionprob"][:n_named])):
            schema = schema._replace(symbols={0: label_array(list(own))})
        symbols = schema.symbols[0].tolist() if 0 in schema.symbols else range(n_named)
        table = ordered(self.emissionprob, symbols, "emissionprob", "symbols_", n_named=n_named)
        return self.replace(emissionprob=table), schema

    def n_named_symbols(self) -> int:
        if self.emissionprob is None:
            return 0
        return np.shape(self.emissionprob)[-1] - (self.min_count is not None)

    def symbol_probabilities(self) -> Array:
        return self.emissionprob

    def mean(self) -> Array:
        return self.emissionprob @ np.arange(self.emissionprob.shape[1], dtype=float)[:, None]
