"""A model that has answered before gives, after any edit, the answer of a model built afresh."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from scipy import sparse

from fasthmm import hmm
from fasthmm._model import memo
from tests.families import CASES, MEANS, START, TRANSMAT, VARIANCES

X = CASES["gaussian-diag"].draw(60)[0]


def gaussian(**changes):
    model = hmm.GaussianHMM(3)
    values = {"startprob_": START, "transmat_": TRANSMAT, "means_": MEANS, "covars_": VARIANCES}
    for name, value in (values | changes).items():
        setattr(model, name, copy.deepcopy(value))
    return model


def settled_score(model, rows=X):
    """The second call makes the memo, and the third uses it."""
    (score,) = {model.score(rows) for _ in range(3)}
    return score


def assert_seen(model, rows, edit):
    before = settled_score(model, rows)
    edit()
    assert settled_score(model, rows) == copy.deepcopy(model).score(rows) != before


def swap_first_two(values):
    values[0], values[1] = copy.copy(values[1]), copy.copy(values[0])


@pytest.mark.parametrize("holder", [np.array, np.asfortranarray, np.ndarray.tolist])
@pytest.mark.parametrize("name", ["startprob_", "transmat_", "means_"])
def test_an_edit_in_place_is_seen(name, holder):
    model = gaussian(**{name: holder(getattr(gaussian(), name))})
    assert_seen(model, X, lambda: swap_first_two(getattr(model, name)))


def test_an_edit_through_another_view_is_seen():
    model, wider = gaussian(), np.hstack([MEANS, MEANS]).astype(np.float32)
    model.means_ = wider[:, :2]
    assert_seen(model, X, lambda: swap_first_two(wider))


def test_an_edit_of_a_sparse_matrix_is_seen():
    model = gaussian(transmat_=sparse.csr_array(TRANSMAT))
    assert_seen(model, X, lambda: swap_first_two(model.transmat_.data))


@pytest.mark.parametrize("name", ["startprob_", "transmat_", "means_", "covars_"])
def test_an_assignment_is_seen(name):
    model = gaussian()
    value = VARIANCES if name == "covars_" else getattr(model, name)
    assert_seen(model, X, lambda: setattr(model, name, value[::-1]))


@pytest.mark.parametrize("name", CASES)
def test_an_edit_inside_any_family_is_seen(name):
    model, rows = copy.deepcopy(CASES[name].model()), CASES[name].draw(60)[0]
    for value in model.emission.values().values():
        if value is not None and len(value) == 3 and np.any(value[0] != value[1]):
            assert_seen(model, rows, lambda value=value: swap_first_two(value))
            return
    pytest.fail("no parameter was edited")


def test_a_bad_edit_is_refused_each_time_until_it_is_undone():
    model = gaussian()
    score = settled_score(model)
    model.transmat_[0, 0] = np.nan
    for _ in range(2):
        with pytest.raises(ValueError, match="transmat_"):
            model.score(X)
    model.transmat_[0, 0] = TRANSMAT[0, 0]
    assert model.score(X) == score
    with pytest.raises(ValueError, match="shape"):
        model.set_params(n_components=4).score(X)


def test_a_stream_keeps_the_parameters_that_it_began_with():
    model = gaussian()
    settled_score(model)
    stream = model.stream()
    swap_first_two(model.means_)
    np.testing.assert_array_equal(stream.update(X[0]), gaussian().stream().update(X[0]))


def test_inference_adds_nothing_to_a_pickle():
    model = gaussian()
    before = pickle.dumps(model)
    settled_score(model)
    assert pickle.dumps(model) == before


def test_the_memo_goes_with_its_estimator():
    model = gaussian()
    settled_score(model)
    key = id(model)
    assert memo._memos[key].model is not None
    del model
    gc.collect()
    assert key not in memo._memos


def test_a_family_that_refers_to_its_estimator_does_not_keep_it_alive():
    model, rows = copy.deepcopy(CASES["custom"].model()), CASES["custom"].draw(60)[0]
    model.emission.owner = model
    settled_score(model, rows)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
