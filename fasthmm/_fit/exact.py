"""A check of models in which entering some states is seen at its exact time."""

import numpy as np

from fasthmm._fit.search.assigned import posteriors
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart

_ROWS, _MOST_DOUBT = 50_000, 1e-3


def require_shown(model: Model, source: Observations) -> None:
    """Refuse emissions under which a row may or may not be in an exact state.

    A density of entering would compete with a probability of not, so the unit of time would decide.
    """
    n_states, states = model.n_states, model.transitions.exact_states()
    sample, even = source.sample(_ROWS, np.random.default_rng(0)), np.full(n_states, 1 / n_states)
    chain = FreeStart(even), Constant(np.tile(even, (n_states, 1)))
    shares = posteriors(Model(n_states, *chain, model.emission), sample)[:, states].sum(axis=1)
    counts = (sample.row_weights() > 0) & ~np.isnan(sample.data.values).all(axis=1)
    if (np.minimum(shares, 1 - shares)[counts] > _MOST_DOUBT).any():
        raise ValueError(
            f"the emissions leave it open which rows are in the exact state {states[0]}. Mark them "
            f"in a column of covariates, as in exact={{{states[0]}: 'died'}}, or preset emissions "
            "that only this state can give"
        )
