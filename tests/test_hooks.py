"""Subclasses written for hmmlearn, run under both libraries."""

import copy
import pickle

import hmmlearn.base
import hmmlearn.hmm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fasthmm
from fasthmm import hmm
from fasthmm._hmmlearn.steps import count_transitions
from fasthmm.base import BaseHMM
from tests.compat.threads import one_thread  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("one_thread"),
]
LENGTHS = [90, 1, 109]
STATES = np.arange(200) // 20 % 2
WAITS = np.random.default_rng(0).exponential(1 + 9 * STATES)[:, None]
STEPS = {"n_iter": 6, "tol": -np.inf, "init_params": ""}
ACCUMULATE = "_accumulate_sufficient_statistics"


class Waiting:
    """Exponential emissions, whose rates have the letter "r"."""

    def _init(self, X, lengths=None):
        super()._init(X, lengths)
        if self._needs_init("r", "rates_"):
            self.rates_ = np.linspace(0.5, 2, self.n_components * self.n_features) / X.mean()

    def _check(self):
        super()._check()
        if min(self.rates_) <= 0:
            raise ValueError("rates_ must be positive")

    def _compute_log_likelihood(self, X):
        return np.log(self.rates_) - X * self.rates_

    def _generate_sample_from_state(self, state, random_state):
        return [-np.log(random_state.rand()) / self.rates_[state]]

    def _initialize_sufficient_statistics(self):
        return super()._initialize_sufficient_statistics() | {"n": 0, "time": 0, "seen": []}

    def _accumulate_sufficient_statistics(self, stats, X, lattice, posteriors, forward, backward):
        super()._accumulate_sufficient_statistics(stats, X, lattice, posteriors, forward, backward)
        stats["n"] += posteriors.sum(axis=0)
        stats["time"] += X[:, 0] @ posteriors
        stats["seen"].append((lattice, forward, backward, stats["trans"].copy()))

    def _do_mstep(self, stats):
        super()._do_mstep(stats)
        self.rates_[:] = stats["n"] / stats["time"]
        self.stats = stats

    def _get_n_fit_scalars_per_param(self):
        return {"s": 1, "t": 2, "r": 2}


class Ours(Waiting, BaseHMM):
    pass


class Theirs(Waiting, hmmlearn.base.BaseHMM):
    pass


def started(model, **parameters):
    model.startprob_, model.transmat_ = np.array([0.6, 0.4]), np.array([[0.8, 0.2], [0.3, 0.7]])
    for name, value in parameters.items():
        setattr(model, name, np.array(value, float))
    return model


def waiting(kind=Ours, **settings):
    return started(kind(2, params="str", **STEPS | settings), rates_=[2, 0.5])


@pytest.mark.parametrize("implementation", ["log", "scaling"])
def test_a_custom_family_takes_the_steps_that_it_takes_in_hmmlearn(implementation):
    ours, theirs = (
        waiting(kind, implementation=implementation).fit(WAITS, LENGTHS) for kind in (Ours, Theirs)
    )
    for name in "startprob_", "transmat_", "rates_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9)
    assert_allclose(ours.monitor_.history, theirs.monitor_.history, rtol=1e-12)
    assert ours.stats["nobs"] == 3
    for mine, other in zip(ours.stats["seen"], theirs.stats["seen"], strict=True):
        for index in (0, 1, 2, 3) if implementation == "log" else (0, 1, 3):
            assert_allclose(mine[index], other[index], rtol=1e-9, atol=1e-12)
    for method in "score", "predict", "predict_proba", "aic", "bic":
        expected = getattr(theirs, method)(WAITS, LENGTHS)
        assert_allclose(getattr(ours, method)(WAITS, LENGTHS), expected, rtol=1e-9, atol=1e-12)


def test_a_custom_family_starts_samples_and_pickles(tmp_path):
    model = Ours(2, random_state=0).fit(WAITS[:, 0])
    assert model.monitor_.converged
    assert model.n_features == 1
    assert_allclose(1 / model.rates_, [10, 1], rtol=0.3)
    X, states = model.sample(4000)
    assert_allclose([X[states == k].mean() for k in range(2)], 1 / model.rates_, rtol=0.1)
    assert model.sample(0)[0].shape == (0, 1)
    assert pickle.loads(pickle.dumps(model)).score(WAITS) == model.score(WAITS)
    del model.stats
    model.save(tmp_path / "model")
    assert fasthmm.load(tmp_path / "model", classes=[Ours]).score(WAITS) == model.score(WAITS)
    assert_array_equal(clone(model).fit(WAITS).rates_, model.rates_)
    with pytest.raises(ValueError, match="2 columns"):
        model.score(np.ones((5, 2)))


def test_labels_weights_and_sparse_transitions_reach_the_hooks():
    model = waiting().fit(WAITS, states=STATES)
    assert_allclose(1 / model.rates_, [WAITS[np.equal(STATES, k)].mean() for k in range(2)])
    weighted = waiting().fit(WAITS, [90, 110], sample_weight=[2, 1])
    repeated = waiting()
    repeated.transmat_ = sparse.csr_array(repeated.transmat_)
    repeated.fit([WAITS[:90], WAITS[:90], WAITS[90:]])
    assert_allclose(weighted.transmat_, repeated.transmat_.toarray())
    assert_allclose(weighted.rates_, repeated.rates_)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_hook_that_raises_leaves_a_whole_model(error):
    class Failing(Ours):
        def _do_mstep(self, stats):
            super()._do_mstep(stats)
            if self.monitor_.iter == 2:
                raise error

    model = waiting(Failing)
    with pytest.raises(error):
        model.fit(WAITS)
    expected = waiting(n_iter=2).fit(WAITS) if error is KeyboardInterrupt else waiting()
    assert_array_equal(model.rates_, expected.rates_)
    assert_array_equal(model.transmat_, expected.transmat_)
    assert hasattr(model, "n_features") == hasattr(expected, "n_features")


@pytest.mark.parametrize(
    ("table", "message"),
    [(np.zeros((200, 3)), r"\(200, 2\)"), (np.full((200, 2), np.nan), r"\[0, 0\] is nan")],
)
def test_bad_densities_are_refused(table, message):
    model = waiting()
    model._compute_log_likelihood = lambda X: table
    with pytest.raises(ValueError, match=message):
        model.score(WAITS)


def test_an_override_that_would_be_bypassed_is_refused():
    with pytest.raises(TypeError, match="_do_estep"):
        type("Custom", (hmm.GaussianHMM,), {"_do_estep": lambda *arguments: None})


def built_in(name, kind):
    """Data, settings and starting parameters that mean the same to both libraries."""
    rng, shift = np.random.default_rng(1), STATES[:, None]
    table = [[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]]
    if name == "CategoricalHMM":
        return rng.integers(2, size=(200, 1)) + shift, {}, {"emissionprob_": table}
    if name == "MultinomialHMM":
        return (
            rng.multinomial(5, np.take(table, STATES, 0)),
            {"n_trials": 5},
            {"emissionprob_": table},
        )
    if name == "PoissonHMM":
        return rng.poisson(2 + 4 * shift, (200, 2)), {}, {"lambdas_": [[1, 2], [4, 5]]}
    X, means = rng.normal(size=(200, 2)) + 3 * shift, np.array([[0, 1], [2, 3]])
    covars = {"diag": np.ones((2, 2)), "spherical": [1, 2], "full": [np.eye(2)] * 2}
    covars = covars.get(kind, np.eye(2))
    if name == "GaussianHMM":
        return X, {"covariance_type": kind, "covars_prior": 0}, {"means_": means, "covars_": covars}
    parameters = {"means_": [means - 1, means + 1], "covars_": [covars] * 2}
    return X, {"covariance_type": kind, "n_mix": 2}, parameters | {"weights_": np.full((2, 2), 0.5)}


KINDS = ["diag", "spherical", "full", "tied"]
BUILT_INS = [(name, None) for name in ("CategoricalHMM", "MultinomialHMM", "PoissonHMM")]
BUILT_INS += [(name, kind) for name in ("GaussianHMM", "GMMHMM") for kind in KINDS]


def fitted(library, name, kind, hooks, **settings):
    X, own, parameters = built_in(name, kind)
    parent = getattr(library, name)
    methods = {
        hook: lambda self, *a, f=f, hook=hook: f(self, getattr(parent, hook), *a)
        for hook, f in hooks.items()
    }
    model = started(type("Sub", (parent,), methods)(2, **own, **STEPS | settings), **parameters)
    return model.fit(X, LENGTHS), X, ["startprob_", "transmat_", *parameters]


def passing(self, parent, *arguments):
    return parent(self, *arguments)


@pytest.mark.parametrize(
    "hook",
    ["_init", "_check", "_compute_log_likelihood", "_compute_likelihood", "_do_mstep", ACCUMULATE],
)
@pytest.mark.parametrize(("name", "kind"), BUILT_INS)
def test_an_override_that_only_calls_super_changes_nothing(name, kind, hook):
    calls = []
    spy = {hook: lambda *arguments: (calls.append(1), passing(*arguments))[1]}
    model, X, names = fitted(hmm, name, kind, spy)
    plain = fitted(hmm, name, kind, {})[0]
    assert calls
    for attribute in names:
        assert_allclose(getattr(model, attribute), getattr(plain, attribute), rtol=1e-9)
    assert model.score(X) == pytest.approx(plain.score(X), rel=1e-12)


@pytest.mark.parametrize(("name", "kind"), BUILT_INS)
def test_the_statistics_have_hmmlearns_names_and_values(name, kind):
    hooks = {"_do_mstep": lambda self, parent, stats: setattr(self, "stats", stats)}
    ours, theirs = (
        fitted(each, name, kind, hooks, n_iter=1)[0].stats for each in (hmm, hmmlearn.hmm)
    )
    assert ours.keys() == theirs.keys()
    for key in theirs.keys() - ({"obs**2"} if kind in ("full", "tied") else set()):
        assert_allclose(ours[key], theirs[key], rtol=1e-9, err_msg=key)


@pytest.mark.parametrize(("name", "kind"), BUILT_INS)
def test_statistics_that_a_hook_changes_are_used(name, kind):
    def forgetting(self, parent, stats, *sequence):
        for key in stats:
            stats[key] = stats[key] * 0.5
        parent(self, stats, *sequence)

    model, X, names = fitted(hmm, name, kind, {ACCUMULATE: forgetting})
    _, settings, parameters = built_in(name, kind)
    plain = started(getattr(hmm, name)(2, **settings, **STEPS), **parameters)
    plain.fit(X, LENGTHS, sample_weight=[0.25, 0.5, 1])
    for attribute in names:
        assert_allclose(getattr(model, attribute), getattr(plain, attribute), rtol=1e-8)


def test_a_hook_costs_no_digits():
    model = hmm.GaussianHMM(1, random_state=0)
    model._do_mstep = lambda stats: hmm.GaussianHMM._do_mstep(model, stats)
    X = WAITS + 1e9
    assert model.fit(X).covars_.item() == pytest.approx(X.var(), rel=1e-9)


def test_an_overridden_density_is_used_by_every_method():
    hooks = {"_compute_log_likelihood": lambda self, parent, X: 0.3 * parent(self, X - X[0])}
    (ours, X, names), (theirs, *_) = (
        fitted(library, "GaussianHMM", "diag", hooks) for library in (hmm, hmmlearn.hmm)
    )
    for attribute in names:
        assert_allclose(getattr(ours, attribute), getattr(theirs, attribute), rtol=1e-8)
    for method in "score", "predict", "predict_proba":
        expected = getattr(theirs, method)(X, LENGTHS)
        assert_allclose(getattr(ours, method)(X, LENGTHS), expected, rtol=1e-8)
    assert_allclose(ours.filter(X)[-1], theirs.predict_proba(X)[-1])


def test_patches_on_an_instance_or_a_class_are_honoured(monkeypatch):
    model = hmm.GaussianHMM(2, random_state=0).fit(WAITS)
    patched = copy.deepcopy(model)
    patched._generate_sample_from_state = lambda state, random_state: [state]
    X, states = patched.sample(50)
    assert_array_equal(X[:, 0], states)
    monkeypatch.setattr(hmm.GaussianHMM, "_compute_likelihood", lambda _, X: np.ones((len(X), 2)))
    assert model.score(WAITS) == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize("hook", ["_compute_log_likelihood", "_do_mstep", ACCUMULATE])
@pytest.mark.parametrize("name", ["VariationalGaussianHMM", "VariationalCategoricalHMM"])
def test_variational_models_take_hooks(name, hook):
    X = np.minimum(WAITS.astype(int), 4)
    plain = getattr(fasthmm, name)(2, n_iter=1, random_state=0).fit(X).set_params(**STEPS)
    model, calls = copy.deepcopy(plain), []
    parent = getattr(model, hook)
    setattr(model, hook, lambda *arguments: (calls.append(1), parent(*arguments))[1])
    assert_allclose(model.fit(X).monitor_.history, plain.fit(X).monitor_.history, rtol=1e-10)
    assert calls


def test_init_and_check_work_on_a_built_in():
    model = hmm.GaussianHMM(2, random_state=0)
    model._init(WAITS, LENGTHS)
    model._check()
    assert np.isfinite(model.score(WAITS))
    model.startprob_ = [0.5, 0.6]
    with pytest.raises(ValueError, match="startprob_"):
        model._check()


@pytest.mark.parametrize("spread", [1, 1000])
def test_count_transitions_against_its_definition(spread):
    densities, alpha, beta = spread * np.random.default_rng(0).normal(size=(3, 30, 4))
    transmat = np.triu(np.full((4, 4), 0.25))
    with np.errstate(divide="ignore"):
        logs = alpha[:-1, :, None] + np.log(transmat) + (densities + beta)[1:, None]
    xi = np.exp(logs - logs.max(axis=(1, 2), keepdims=True))
    expected = (xi / xi.sum(axis=(1, 2), keepdims=True)).sum(axis=0)
    assert_allclose(count_transitions(transmat, densities, alpha, beta), expected, atol=1e-11)
