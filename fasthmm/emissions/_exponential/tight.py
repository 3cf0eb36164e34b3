"""Linear log-densities and statistics, with a centred form for states that would cancel them."""

from typing import Any

import numpy as np

from fasthmm._engine import Statistics, Window
from fasthmm._typing import Array
from fasthmm.emissions._exponential.linear import LinearLikelihoods, Observed
from fasthmm.emissions._exponential.spread import Spread


class TightLikelihoods(LinearLikelihoods):
    """Values go to the statistic "features" if `linear`, and otherwise to "spread"."""

    linear: bool
    divergence: Any

    def tight_densities(self, values: Array, features: Array, out: Array) -> None:
        raise NotImplementedError

    def spread_of(self, features: Array) -> Spread:
        raise NotImplementedError

    def add_scatter(self, values: Array, features: Array, weights: Array, spread: Spread) -> None:
        """Add to the scatter about the spread's own mean."""
        raise NotImplementedError

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        if self.linear:
            super().log_density(window, observed, out)
            return
        for begin, end in window.slices(self.cost, 0, len(out)):
            steps = slice(begin, end)
            self.tight_densities(observed.values[steps], observed.features[steps], out[steps])

    def new_statistics(self) -> Statistics:
        return super().new_statistics() | {"spread": Spread.empty(self.divergence, self.shape[::2])}

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        if self.linear:
            super().accumulate(window, observed, weights, sums)
            return
        self.add_features(window, observed, weights, features := np.zeros(self.shape))
        spread = self.spread_of(features)
        spread.scatter[:] = 0
        for begin, end in window.slices(self.cost, window.begin, window.end):
            steps = slice(begin, end)
            self.add_scatter(
                observed.values[steps], observed.features[steps], weights[steps], spread
            )
        sums["spread"] += spread
        # A spread stands for two features and their weight. Any more stay as they are.
        sums["features"][:, 3:] += features[:, 3:]
