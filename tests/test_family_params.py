"""scikit-learn's parameter protocol on emission families."""

from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from fasthmm import HMM
from fasthmm.emissions import CustomEmission, Gamma, Gaussian, Independent

_NOISE = np.random.default_rng(0).normal(size=(240, 2))
X = _NOISE @ [[1, 0.9], [0, 0.3]] + 6 * np.tile(np.repeat([0, 1], 20), 6)[:, None]


def test_a_grid_search_finds_the_covariance_type():
    family, grid = Gaussian(), {"emission__covariance_type": ["diag", "full"]}
    search = GridSearchCV(HMM(2, family, random_state=0, n_init=1), grid, cv=2).fit(X)
    assert search.best_estimator_.emission_.covars.shape == (2, 2, 2)
    assert family.covariance_type == "diag"


def test_a_shared_or_fitted_family_stays_as_it_is():
    inner = Gaussian()
    family = Independent({(0, 1): inner})
    model, other = HMM(2, family, random_state=0, n_init=1).fit(X), HMM(2, family)
    score = model.score(X)
    model.set_params(**{"emission__0,1__covariance_type": "full"})
    assert other.emission[0, 1] is inner
    assert inner.covariance_type == "diag"
    assert model.score(X) == score
    assert clone(model).get_params()["emission__0,1__covariance_type"] == "full"
    assert model.fit(X).score(X) > score + 100


def test_an_unknown_name_changes_nothing():
    family = Independent({"a": Gamma(), "a__b": Gamma()})
    with pytest.raises(ValueError, match=r"no parameter 'c'.*a__zero_mass"):
        family.set_params(a__zero_mass=True, c=1)
    family.set_params(a__b__zero_mass=True)
    assert (family["a"].zero_mass, family["a__b"].zero_mass) == (False, True)


def test_a_custom_family_has_its_fields_as_parameters():
    @dataclass
    class Own(CustomEmission):
        rates: object = None
        shift: float = 0.0

    model = clone(HMM(2, Own([1, 2])).set_params(emission__shift=3.0))
    assert model.emission.get_params() == {"rates": [1, 2], "shift": 3.0}
