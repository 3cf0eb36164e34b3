"""Known states in queries, masks, names and `must_end`, against path enumeration."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import fasthmm
from fasthmm.emissions import Autoregressive, Gaussian, Poisson
from fasthmm.transitions import SemiMarkov
from tests.oracles import enumerate_paths, log

MEANS = np.array([[0.0], [3.0], [6.0]])
TRANSMAT = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]])
BAND = np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]])
NAMES = np.array(["rest", "walk", "run"])


def preset(must_end=False):
    model = fasthmm.GaussianHMM(3)
    model.means_, model.covars_ = MEANS, np.ones((3, 1))
    model.startprob_, model.transmat_ = (
        ([1, 0, 0], BAND) if must_end else ([0.5, 0.3, 0.2], TRANSMAT)
    )
    return fasthmm.left_to_right(model, must_end=True) if must_end else model


def enumerated(model, X, mask):
    table = -0.5 * (X - MEANS.T) ** 2 - 0.5 * np.log(2 * np.pi)
    return enumerate_paths(model.startprob_, model.transmat_, table + log(mask))


def mask_around(path, rng):
    return (rng.random((len(path), 3)) < 0.5) | np.eye(3, dtype=bool)[path]


@pytest.mark.parametrize("must_end", [False, True])
@pytest.mark.parametrize(
    "form", ["numbers", "names", "mask", "rows", "frame", "frames", "numbered"]
)
def test_queries_sum_over_the_paths_that_agree(form, must_end):
    model, rng = preset(must_end), np.random.default_rng(1)
    model.state_names_ = NAMES
    X, path = rng.normal(3, 2, (6, 1)), np.array([0, 0, 1, 1, 2, 2])
    mask, known = mask_around(path, rng), np.array([-1, 0, -1, 1, -1, -1])
    states = {
        "numbers": known,
        "names": [NAMES[k] if k >= 0 else None for k in known],
        "mask": mask.copy(),
        "rows": mask.tolist(),
        "frame": pd.DataFrame(mask, columns=NAMES)[["run", "rest", "walk"]],
        "frames": [pd.DataFrame(mask, columns=NAMES)[["run", "rest", "walk"]]],
        "numbered": pd.DataFrame(mask)[[2, 0, 1]],
    }[form]
    if form in ("numbers", "names"):
        mask = (known[:, None] < 0) | (known[:, None] == np.arange(3))
    mask[-1, :2] &= not must_end
    exact = enumerated(model, X, mask)
    assert model.score(X, states=states) == pytest.approx(exact.log_likelihood)
    assert model.aic(X, states=states) == pytest.approx(
        2 * model.n_parameters() - 2 * exact.log_likelihood
    )
    assert np.allclose(model.predict_proba(X, states=states), exact.posteriors)
    assert np.allclose(model.filter(X, states=states)[-1], exact.posteriors[-1])
    assert (model.predict(X, states=states) == exact.paths[exact.log_probs.argmax()]).all()
    assert np.allclose(
        model.decode_nbest(X, n=2, states=states)[0], np.sort(exact.log_probs)[:-3:-1]
    )
    assert mask[np.arange(6), model.sample_posterior(X, n_paths=50, states=states)].all()
    assert np.isfinite(model.pseudo_residuals(X, kind="ordinary", states=states)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"emission": Autoregressive(1)},
        {"emission": Autoregressive(1, form="mean")},
        {"transitions": SemiMarkov(Poisson())},
        {"tied": {"covars": True}},
        {},
    ],
)
def test_a_mask_is_the_sum_of_its_labels_in_any_model(settings):
    (X, path), rng = preset().sample(200, random_state=0), np.random.default_rng(0)
    given = {} if settings else {"covariates": rng.normal(size=(200, 1))}
    model = fasthmm.HMM(3, **({"emission": Gaussian()} | settings), random_state=0, n_init=1)
    model.fit(X, states=mask_around(path, rng), **given)
    assert (model.predict(X, **given) == path).mean() > 0.8
    mask, known = np.ones((200, 3), bool), np.full(200, -1)
    mask[50, 1], scores = False, []
    for known[50] in (0, 2):
        scores.append(model.score(X, states=known, **given))
    assert model.score(X, states=mask, **given) == pytest.approx(np.logaddexp(*scores))


@pytest.mark.filterwarnings("error")
def test_a_mask_names_the_states_of_a_fit():
    (X, path), rng = preset().sample(600, random_state=0), np.random.default_rng(0)
    mask = np.eye(3, dtype=bool)[2 - path]
    mask[np.arange(600), (2 - path + rng.integers(1, 3, 600)) % 3] = True
    model = fasthmm.GaussianHMM(3, random_state=0).fit(
        [X[:250], X[250:]], states=[mask[:250], mask[250:]]
    )
    assert np.allclose(model.means_, MEANS[::-1], atol=0.3)
    assert model.uncertainty(X, [250, 350], states=mask).at_maximum
    with pytest.raises(ValueError, match="bootstrap takes no mask"):
        model.uncertainty(X, states=mask, method="bootstrap")


@pytest.mark.parametrize(
    ("states", "message"),
    [
        (np.zeros((4, 3), bool), "allows no state at row 0"),
        (np.ones((4, 2), bool), r"mask of shape \(4, 3\)"),
        (np.ones((4, 3)), "dtype float64"),
        (["a", "b", "c", "d"], "4 names"),
        (["a", -1, "c", "a"], "either numbers or names"),
    ],
)
def test_bad_states(states, message):
    with pytest.raises(ValueError, match=message):
        fasthmm.GaussianHMM(3).fit(np.arange(4.0), states=states)


def test_names_are_kept_shown_and_dropped(tmp_path):
    X, path = preset().sample(300, random_state=0)
    model = fasthmm.GaussianHMM(3, random_state=0).fit(X, states=NAMES[path])
    assert model.state_names_.tolist() == ["rest", "run", "walk"]
    assert np.allclose(model.means_, MEANS[[0, 2, 1]], atol=0.3)
    model.save(tmp_path / "m.hmm")
    loaded = fasthmm.load(tmp_path / "m.hmm")
    assert loaded.score(X, states=NAMES[path]) == model.score(X, states=np.array([0, 2, 1])[path])
    assert "to walk" in loaded.summary() and "\n   rest  " in loaded.summary()
    with pytest.raises(ValueError, match="'fly', which is not in state_names_"):
        model.partial_fit(X[:2], states=["run", "fly"])
    assert not hasattr(model.fit(X), "state_names_")
    model.fit(X, states=pd.Series(pd.Categorical.from_codes(path, NAMES)))
    assert model.state_names_.tolist() == NAMES.tolist()
    assert np.allclose(model.means_, MEANS, atol=0.3)


def test_plots_show_names():
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    model = preset()
    model.state_names_ = NAMES
    ax = fasthmm.plot.transitions(model, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES.tolist()


def test_must_end_in_fits_clones_and_files(tmp_path):
    truth = preset(must_end=True)
    words, paths = zip(*(truth.sample(12, random_state=seed) for seed in range(40)), strict=True)
    model = fasthmm.left_to_right(fasthmm.GaussianHMM(3, random_state=0), must_end=True)
    model = clone(model).fit(list(words))
    assert np.allclose(model.means_, MEANS, atol=0.4)
    assert model.score(list(words)) >= truth.score(list(words))
    assert model.uncertainty(list(words)).at_maximum
    model.save(tmp_path / "m.hmm")
    loaded, fragment = fasthmm.load(tmp_path / "m.hmm"), words[0][:2]
    assert loaded.score(fragment) == -np.inf
    assert np.isfinite(loaded.forecast(fragment, steps=1).mean).all()
    with pytest.raises(ValueError, match=r"sequence 1 .*must_end"):
        loaded.predict([words[0], fragment])
    with pytest.raises(ValueError, match="rules that out for sequence 0"):
        loaded.score(fragment, states=[0, 1])
    assert np.isfinite(fasthmm.left_to_right(loaded).score(fragment))
    model.fit(list(words), states=[NAMES[path] for path in paths])
    assert model.state_names_.tolist() == NAMES.tolist()


def test_samples_are_drawn_given_their_end():
    model, rng = preset(must_end=True), np.random.default_rng(0)
    paths = np.array([model.sample(5, rng)[1] for _ in range(1000)])
    table = np.zeros((5, 3))
    table[-1, :2] = -np.inf
    exact = enumerate_paths([1, 0, 0], BAND, table)
    assert np.allclose(np.eye(3)[paths].mean(axis=0), exact.posteriors, atol=0.05)
    assert model.sample(2, currstate=1)[1].tolist() == [1, 2]
    with pytest.raises(ValueError, match="no path reaches state 2"):
        model.sample(2)


def test_a_blank_is_an_unknown_state():
    X, model = [0.1, 0.3, 5.2, 4.9, 0.2, 5.0], fasthmm.GaussianHMM(2, random_state=0)
    model.fit(X, states=["low", "", "high", " ", "low", None])
    assert model.state_names_.tolist() == ["high", "low"]
    assert model.score(X, states=[""] * 6) == model.score(X)
