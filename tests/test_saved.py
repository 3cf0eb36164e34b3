"""Every estimator and family survives a file, and the files of earlier releases still load."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fasthmm
from fasthmm import emissions, transitions
from fasthmm._io.registry import BUILT_IN
from fasthmm.base import BaseHMM
from tests.families import UNIVARIATE
from tests.saved_models import CLASSES, EXPECTED, FOLDER, MODELS, data, fitted
from tests.test_storage import take_apart

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_every_public_class_is_registered_and_has_a_file():
    estimators = {name for name in fasthmm.__all__ if name.endswith("HMM")}
    families = set(emissions.__all__) - {"Emission", "CustomEmission"}
    chains = set(transitions.__all__) - {"Transitions"}
    assert estimators | families | chains | {"ConvergenceMonitor"} == BUILT_IN
    assert (estimators | families) - MODELS.keys() <= {"HMM", *UNIVARIATE}


@pytest.mark.parametrize("name", MODELS)
def test_a_kept_file_gives_its_score(name):
    model, (X, more) = fasthmm.load(FOLDER / f"{name}.hmm", classes=CLASSES), data(name)
    found = {"score": model.score(X, **more), "aic": model.aic(X, **more)}
    assert found == pytest.approx(json.loads(EXPECTED.read_text())[name], rel=1e-12)
    if not more:
        assert model.partial_fit(X[60:]).score(X) != found["score"]


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_behaves_bit_for_bit_the_same(name, tmp_path):
    model, (X, more) = fitted(name), data(name)
    first, second = tmp_path / "first", tmp_path / "second"
    model.save(first)
    back = fasthmm.load(first, classes=CLASSES)
    back.save(second)
    assert first.read_bytes() == second.read_bytes()
    assert not re.findall(r'"_\w+":', json.dumps(take_apart(first)[0])), "private names in the file"
    assert back.summary() == model.summary()
    assert_array_equal(back.sample(len(X), **more)[0], model.sample(len(X), **more)[0])
    assert_array_equal(back.predict_proba(X, **more), model.predict_proba(X, **more))
    if not more:
        assert back.partial_fit(X[60:]).score(X) == model.partial_fit(X[60:]).score(X)
    for each in (model, back):
        each.set_params(init_params="").fit(X, **more)
    assert back.bic(X, **more) == model.bic(X, **more)


class Shifted(BaseHMM):
    """Emissions by hmmlearn's hooks."""

    def _init(self, X, lengths=None):
        super()._init(X, lengths)
        self.centres_ = np.array([X.min(), X.max()]) / 2

    def _compute_log_likelihood(self, X):
        return -((X - self.centres_) ** 2) / 2


def test_a_subclass_with_hooks(tmp_path):
    X = data("sparse")[0]
    model = Shifted(2, random_state=0, n_iter=3).fit(X)
    model.save(tmp_path / "model")
    back = fasthmm.load(tmp_path / "model", classes=[Shifted])
    assert back.score(X) == model.score(X)
    assert back.summary().startswith("Shifted with 2 states\n")
    assert not re.findall(r'"_\w+":', json.dumps(take_apart(tmp_path / "model")[0]))
