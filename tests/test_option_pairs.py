"""Each option with each other one, in every method: it is right, or refused with the reason."""

import contextlib
import functools
import pickle
import re

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.base import clone

import fasthmm
from fasthmm.emissions import Gaussian
from fasthmm.transitions import Constant, ContinuousTime
from tests.families import Exponential
from tests.options import NAMES, Case, call, combinations

KNOWN = "transcripts", "labels", "mask", "names"
FITS = "fit_from_start default_fit hessian copies summary reorder_states fit_many"
WITH_BAG = f"{FITS} score predict"
# The options, the checks that refuse them ("*" for all, "-" for all but), and the reason.
REFUSALS = [
    ("lags regression", "*", "Pass the lags as covariates"),
    ("hamilton regression", "*", "Pass the lags as covariates"),
    ("hamilton independent", "*", "only by itself, not within Independent"),
    ("hamilton semi_markov", "*", "does not go with semi-Markov transitions"),
    ("hamilton transcripts", "*", "depend on earlier states"),
    ("logit transcripts", "*", "need one transition matrix"),
    ("continuous transcripts", "*", "need one transition matrix"),
    ("semi_markov transcripts", "*", "need one transition matrix"),
    ("continuous stationary", "- log_emission", "does not suit ContinuousTime: fit or set"),
    ("continuous must_end", "*", "left_to_right .* no matrix for one step"),
    ("semi_markov must_end", "*", "left_to_right .* no matrix for one step"),
    ("continuous prior", "*", "transmat_prior .* no matrix for one step"),
    ("semi_markov prior", "*", "transmat_prior .* no matrix for one step"),
    ("stationary must_end", "*", "would start in its last state"),
    ("lags", "ordinary_residuals", "later rows depend on a value itself"),
    ("hamilton", "ordinary_residuals", "later rows depend on a value itself"),
    ("hamilton", "log_emission", "depends on earlier states"),
    ("covariates", "partial_fit", "their M-step needs every row"),
    (
        "exact",
        "sample residuals ordinary_residuals one_step_forecasts bootstrap",
        "decides the time",
    ),
    ("mask", "bootstrap", "does not say how to draw one"),
    ("transcripts", "sandwich bootstrap", "could neither cut nor draw"),
    ("must_end", "bootstrap", "keeps the lengths"),
    ("must_end", "reorder_states", "numbered in the order of visits"),
    ("bag", f"- {WITH_BAG} sandwich bootstrap", "only fit, score, .* take a Dask bag"),
    ("bag", "sandwich bootstrap", "no Dask bag, but 'hessian' does"),
    ("bag must_end", f"{FITS} sandwich bootstrap", "a fit takes no Dask bag"),
    ("bag groups", "*", "each of its items is a sequence"),
    *((f"bag {each}", "*", "observations alone") for each in ("covariates", "weights", *KNOWN)),
]
CHECKS = {}


def check(*unless):
    """Register a check. Its method has no argument for the options `unless`."""
    return lambda function: CHECKS.setdefault(function.__name__, (function, set(unless)))


class Trial(Case):
    """A case with a few rows, whose paths can be listed, and with enough rows for a fit."""

    def __init__(self, options, folder, seed=0):
        super().__init__(options, seed)
        self.folder, self.few, self.many = folder, self.draw([5, 6], 3), self.draw([40, 30] * 4)
        (self.small, self.back), self.large = self.arguments(self.few), self.arguments(self.many)[0]
        self.joint = functools.cache(lambda i, **how: Case.joint(self, self.few[i], **how))

    @functools.cached_property
    def truth(self):
        return self.model()

    @functools.cached_property
    def fitted(self):
        return call(self.model(tol=1e-5).fit, self.large)

    @functools.cached_property
    def brief(self):
        return self.model(False, n_init=1, n_iter=1).fit(**self.large)

    def ask(self, method, **options):
        return call(getattr(self.truth, method), self.small, **options)

    def split(self, by_row):
        """A result for the few rows, by sequence and without the rows that have no state."""
        return [each[int(self.lags) :] for each in np.split(np.asarray(by_row)[self.back], [5])]

    def posteriors(self, index, **how):
        paths, joint = self.joint(index, **how)
        return np.einsum("p,ptk->tk", joint / joint.sum(), np.eye(3)[paths])

    def objective(self, model):
        """What a fit to the many rows maximises."""
        if self.bag:
            total = call(model.score, self.large)
        else:
            scores = call(model.score_sequences, self.large)
            weights = self.large.get("sample_weight", np.ones(len(scores)))
            total = scores[weights > 0] @ weights[weights > 0]
        if not self.prior:
            return total
        matrix = sparse.csr_array(getattr(model, "transmat_", self.matrix)).toarray()
        if self.semi_markov:
            return total + np.log(matrix[self.jumps > 0]).sum()
        return total + np.log(matrix[self.matrix > 0]).sum()

    def assert_obeys(self, model):
        values = values_of(model)
        for name, fixed in (self.constraints["fixed"] or {}).items():
            fixed = np.reshape(fixed, values[name].shape)
            assert_allclose(values[name][fixed == fixed], fixed[fixed == fixed], 1e-12)
        for name, labels in (self.constraints["tied"] or {}).items():
            shared = values[name] if labels is True else values[name][np.equal(labels, 0)]
            assert_allclose(shared, np.mean(shared), 1e-9)
        if self.must_end or self.sparse or self.exact:
            matrix = values["rates" if self.continuous else "transmat"]
            assert not matrix[self.matrix == 0].any()
        if self.names:
            assert model.state_names_[:2].tolist() == NAMES[:2].tolist()


def values_of(model):
    values = model.emission_.values() | model.transitions_.values()
    return {name: x.toarray() if sparse.issparse(x) else x for name, x in values.items()}


def assert_same(one, other, tolerance=0):
    for name, value in values_of(one).items():
        assert_allclose(values_of(other)[name], value, tolerance, tolerance, err_msg=name)


# Queries, against the sum over all paths.


@check("weights")
def score(t):
    expected = sum(np.log(t.joint(i)[1].sum()) for i in range(2))
    assert_allclose(t.ask("score"), expected, 1e-10)
    assert_allclose(t.ask("aic"), 2 * t.truth.n_parameters() - 2 * expected, 1e-10)


@check("weights")
def bic(t):
    columns = ["y", "tag"][: 1 + t.independent]
    n_rows = sum(rows[columns][t.n_lags :].notna().any(axis=1).sum() for rows in t.few)
    assert_allclose(t.ask("bic") + 2 * t.ask("score"), t.truth.n_parameters() * np.log(n_rows))


@check("weights")
def predict(t):
    found = t.ask("predict")
    for i, path in enumerate(t.split(np.concatenate(found.compute()) if t.bag else found)):
        paths, joint = t.joint(i)
        assert_allclose(joint[(paths == path).all(axis=1)], joint.max(), 1e-10)


@check("weights")
def predict_proba(t):
    for i, found in enumerate(t.split(t.ask("predict_proba"))):
        assert_allclose(found, t.posteriors(i), 0, 1e-10)


@check("weights")
def decode_map(t):
    log_prob, found = t.ask("decode", algorithm="map")
    expected = 0
    for i, path in enumerate(t.split(found)):
        assert_array_equal(path, t.posteriors(i).argmax(axis=1))
        expected += np.log(t.joint(i)[1][(t.joint(i)[0] == path).all(axis=1)].item())
    assert_allclose(log_prob, expected, 1e-10)


@check("weights", "transcripts")
def decode_nbest(t):
    best = np.sort(np.outer(*(np.sort(t.joint(i)[1])[-3:] for i in range(2))), None)[:-4:-1]
    assert_allclose(t.ask("decode_nbest", n=3)[0], np.log(best[best > 0]), 1e-10)


@check("weights", "transcripts")
def sample_posterior(t):
    shares = np.eye(3)[t.ask("sample_posterior", n_paths=2000)].mean(axis=0)
    for i, found in enumerate(t.split(shares)):
        assert_allclose(found, t.posteriors(i), 0, 0.05)


@check("weights", "transcripts")
def filter_(t):
    for i, found in enumerate(t.split(t.ask("filter"))):
        assert_allclose(found[-1], t.posteriors(i)[-1], 0, 1e-10)
        paths, joint = Case.joint(t, t.few[i][:4], ends=False)
        assert_allclose(found[3 - t.lags], np.bincount(paths[:, -1], joint) / joint.sum(), 0, 1e-10)


@check("weights", "transcripts", "labels", "mask", "names")
def log_emission(t):
    for rows, found in zip(t.few, t.split(t.ask("log_emission")), strict=True):
        constant = np.arange(3)[:, None].repeat(len(found), axis=1)
        assert_allclose(np.exp(found).T, t.emitted(rows, constant)[0], 1e-10, 1e-300)


@check("weights", "transcripts", "labels", "mask", "names", "groups", "bag")
def stream(t):
    live, given = t.truth.stream(lag=2), t.arguments(t.few[1:])[0]
    for rows in slice(0, 1), slice(1, 4), 4, 5:
        parts = [given[name].iloc[rows] for name in ("X", "covariates") if name in given]
        live.update(*parts)
    assert_allclose(live.log_likelihood, np.log(t.joint(1, ends=False)[1].sum()), 1e-10)
    assert_allclose(live.recent, t.posteriors(1, ends=False)[-3:], 0, 1e-10)
    future = (
        {"future_covariates": parts[1].to_frame().T.assign(time=99, died=False)}
        if t.covariates
        else {}
    )
    expected = call(t.truth.forecast, given, steps=1, quantiles=None, **future)
    assert_allclose(live.forecast(quantiles=None, **future).mean, expected.mean, 1e-10)


def last_row(t):
    """Of the very last row, given those before: p(state), and the mean and mid-quantile of y."""
    paths, joint = t.joint(1, ends=False, sees_last=False)
    _, means, below = t.emitted(t.few[1], paths)
    weights = joint / joint.sum()
    return np.bincount(paths[:, -1], weights), weights @ means[:, -1], weights @ below[:, -1]


@check("weights", "transcripts")
def forecast(t):
    given, last = t.arguments([t.few[0], t.few[1][:-1]])[0], t.few[1][-1:]
    future = last[list(given["covariates"])] if t.covariates else None
    found = call(t.truth.forecast, given, steps=1, quantiles=None, future_covariates=future)
    if t.exact:  # The chance of having died by then, and not the density of dying.
        alive = Case.matrices(t, t.few[1].assign(died=False))[-1]
        paths, joint = Case.joint(t, t.few[1][:-1])
        assert_allclose(
            found.states[0, :2], (joint @ alive[paths[:, -1]])[:2] / joint.sum(), 0, 1e-10
        )
    else:
        assert_allclose([*found.states[0], found.mean[0, 0]], np.hstack(last_row(t)[:2]), 0, 1e-10)


@check("weights", "transcripts")
def one_step_forecasts(t):
    found, last = t.ask("one_step_forecasts"), t.back[-1]
    assert_allclose(
        [*found.states[last], found.mean[last, 0]], np.hstack(last_row(t)[:2]), 0, 1e-10
    )


def residual(t, kind):
    found = t.ask("pseudo_residuals", kind=kind)[t.back[-1], 0]
    assert_allclose(special.ndtr(found), last_row(t)[2], 0, 1e-10)


@check("weights", "transcripts")
def residuals(t):
    residual(t, "forecast")


@check("weights", "transcripts")
def ordinary_residuals(t):
    residual(t, "ordinary")


@check("weights", "transcripts", "labels", "mask", "names", "groups", "bag", "gaps")
def sample(t):
    given = {name: t.large[name] for name in ("lengths", "covariates") if name in t.large}
    X, path = t.truth.sample(**given)
    assert np.isfinite(t.truth.score(X, states=path, **given))
    assert (t.truth.predict(X, **given) == path).mean() > 0.8
    found = t.truth.pseudo_residuals(X, **given)[:, 0]
    assert abs(np.nanmean(found)) < 0.25 and abs(np.nanstd(found) - 1) < 0.25


# Fits.


@check()
def fit_from_start(t):
    history, best = np.array(t.fitted.monitor_.history), t.objective(t.fitted)
    t.assert_obeys(t.fitted)
    assert best > t.objective(t.truth)
    if not t.prior:
        assert np.diff(history).min() > -1e-8
        assert_allclose(history[[0, -1]], [t.objective(t.truth), best], 0, 1e-3)


@check()
def default_fit(t):
    model = call(t.model(False).fit, t.large)
    t.assert_obeys(model)
    assert t.objective(model) > t.objective(t.fitted) - 0.05


@check()
def partial_fit(t):
    model = call(t.model(False, n_init=1).partial_fit, t.large)
    t.assert_obeys(model.partial_fit(**t.large))
    model = t.model()
    for _ in range(4):
        t.assert_obeys(model.partial_fit(**t.large))
    truth, best = t.objective(t.truth), t.objective(t.fitted)
    assert (truth + best) / 2 < t.objective(model) < best + 1e-3


def errors(t, method):
    return call(t.fitted.uncertainty, t.large, method=method, n_replicates=8)


@check()
def hessian(t):
    t.hessian = errors(t, "hessian")
    assert t.hessian.at_maximum
    assert not t.hessian.of(t.objective).standard_error > 0.05  # Its gradient is zero.
    assert (t.hessian.standard_errors[t.level][0] > 0).all()


def agrees_with_hessian(t, method):
    ratios = errors(t, method).standard_errors[t.level][0] / t.hessian.standard_errors[t.level][0]
    assert (abs(np.log(ratios)) < np.log(4)).all()


@check()
def sandwich(t):
    agrees_with_hessian(t, "sandwich")


@check()
def bootstrap(t):
    agrees_with_hessian(t, "bootstrap")


# What is done with a fitted model.


@check()
def copies(t):
    t.fitted.save(t.folder / "model")
    loaded, pickled = fasthmm.load(t.folder / "model"), pickle.loads(pickle.dumps(t.fitted))
    assert t.objective(loaded) == t.objective(pickled) == t.objective(t.fitted)
    assert loaded.summary() == pickled.summary()
    assert_same(*(twin.set_params(n_iter=1).fit(**t.large) for twin in (loaded, pickled)))
    assert_same(clone(t.brief).fit(**t.large), t.brief)


@check()
def summary(t):
    text = t.fitted.summary()
    assert f"{t.fitted.n_parameters()} free parameters" in text and "edited" not in text
    assert (NAMES[0] in text) == t.names
    if shown := re.search(r"AIC ([-\d,.]*\d)", text):
        assert_allclose(float(shown[1].replace(",", "")), call(t.fitted.aic, t.large), 0, 0.06)


@check("labels", "mask", "transcripts")
def reorder_states(t):
    order = [2, 0, 1]
    model = fasthmm.reorder_states(t.fitted, order)
    assert_allclose(call(model.score, t.large), call(t.fitted.score, t.large), 1e-10)
    assert model.n_parameters() == t.fitted.n_parameters()
    back = fasthmm.reorder_states(model.fit(**t.large), np.argsort(order))
    assert_allclose(t.objective(back), t.objective(t.fitted), 0, 1e-2)
    t.assert_obeys(back)


@check(*KNOWN, "weights", "groups")
def fit_many(t):
    sets = [t.arguments([rows])[0] for rows in t.many[:2]]
    covariates = [each["covariates"] for each in sets] if t.covariates else None
    model = t.model(False, n_init=1, n_iter=1)
    found = fasthmm.fit_many(model, [each["X"] for each in sets], covariates=covariates)
    assert_same(found[1], model.fit(**sets[1]))


@check(*KNOWN)
def classifier(t):
    model, classes = t.model(n_iter=3), [0, 0, 1, 1] * 2
    found = call(fasthmm.HMMClassifier(model, class_prior="uniform").fit, t.large, y=classes)
    own = t.arguments(t.many[:2] + t.many[4:6])[0]
    own |= {"sample_weight": t.large["sample_weight"][[0, 1, 4, 5]]} if t.weights else {}
    assert_allclose(call(found.models_[0].score, own), call(model.fit(**own).score, own), 2e-3)
    t.assert_obeys(found.models_[0])
    scores = np.column_stack([call(each.score_sequences, t.large) for each in found.models_])
    assert_allclose(call(found.predict_proba, t.large), special.softmax(scores, axis=1), 0, 1e-10)


@check(*KNOWN, "weights")
def select_n_components(t):
    options = {
        "model": t.model(False, n_init=1, n_iter=1),
        "candidates": [3],
        "criterion": "heldout",
        "n_folds": 2,
    }
    table = call(fasthmm.select_n_components, t.large, **options).table
    assert table["bic"] == call(t.brief.bic, t.large)
    assert -np.inf < table["heldout"] < table["log_likelihood"] / 2


def reason_for_refusing(options, name):
    reasons = (
        reason
        for refused, checks, reason in REFUSALS
        if set(refused.split()) <= options and (name in checks.split()) != (checks[0] in "*-")
    )
    return "|".join(reasons)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("options", combinations(2), ids="-".join)
def test_pair(options, tmp_path):
    trial = Trial(options, tmp_path)
    with dask.config.set(scheduler="synchronous"):
        for name, (function, unless) in CHECKS.items():
            if trial.options & unless:
                continue
            reason = reason_for_refusing(trial.options, name)
            with pytest.raises(ValueError, match=reason) if reason else contextlib.nullcontext():
                function(trial)


def test_two_parts_may_not_share_a_parameters_name():
    model = fasthmm.HMM(2, Exponential(), transitions=ContinuousTime(0))
    with pytest.raises(ValueError, match="both have a parameter called 'rates'"):
        model.fit([1, 2, 9, 8], covariates=[0, 1, 2, 3])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("params", ["ste", "se"], ids=["zeros", "held"])
def test_a_default_fit_numbers_its_states_to_suit_the_transitions(params, seed):
    rng = np.random.default_rng(seed)
    jumps = np.eye(6, k=-1) + np.eye(6, k=1) if "t" in params else rng.gamma(0.5, size=(6, 6))
    chain = Constant((odds := jumps + 8 * np.eye(6)) / odds.sum(axis=1, keepdims=True))
    means = 4.0 * rng.permutation(6)[:, None]
    truth = fasthmm.HMM(6, Gaussian(means, np.ones((6, 1))), transitions=chain, stationary=True)
    X, _ = truth.sample(600, random_state=seed)
    model = fasthmm.HMM(6, Gaussian(), transitions=chain, params=params, random_state=0).fit(X)
    assert model.score(X) > truth.score(X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_refit_drops_the_slopes_of_a_jump_that_the_fit_never_saw(tmp_path):
    """They may have grown without bound while its rate fell to nothing."""
    t = Trial(["rates_on"], tmp_path)
    model = t.model()
    rates, slopes = t.jumps.copy(), model.transitions.rate_slopes.copy()
    rates[0, 2], slopes[0, 2] = 1e-60, -30
    model.set_params(transitions__allowed=None, transitions__rates=rates)
    model.set_params(transitions__rate_slopes=slopes).fit(**t.large)
    other = t.arguments(t.many[:6])[0]
    before = model.score(**other)
    assert model.set_params(n_iter=1).fit(**other).monitor_.history[0] > before - 5
