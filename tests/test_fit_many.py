import copy
import gc
import signal
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import fasthmm
from fasthmm import HMM, GaussianHMM, VariationalGaussianHMM, emissions, fit_many
from fasthmm.base import SpareStateWarning
from tests.families import CASES

pytestmark = pytest.mark.filterwarnings("ignore::fasthmm.base.SpareStateWarning")


def series(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(4.0 * (np.arange(n_rows) // 20 % 2))


def assert_same_fit(one, other):
    assert list(one.monitor_.history) == list(other.monitor_.history)
    for name, value in one._model().values().items():
        assert_array_equal(value, other._model().values()[name])


@pytest.mark.parametrize("name", ["gaussian-diag", "categorical", "poisson", "custom"])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_each_result_is_that_of_a_fit_alone(name, n_jobs):
    case = CASES[name]
    datasets = [case.draw(n, seed)[0] for seed, n in enumerate([90, 300, 150, 700])]
    datasets.append([datasets[0], datasets[2]])
    model = HMM(3, case.blank(), random_state=np.random.default_rng(1), n_jobs=n_jobs)
    fitted = fit_many(model, datasets)
    assert not hasattr(model, "transmat_")
    for one, X in zip(fitted, datasets, strict=True):
        assert one.n_jobs == n_jobs
        assert_same_fit(one, copy.deepcopy(model).fit(X))


def test_presets_are_copied_and_shared_with_no_one():
    model = GaussianHMM(2, params="mc", init_params="", n_jobs=2)
    model.startprob_, model.transmat_ = np.array([0.5, 0.5]), np.array([[0.9, 0.1], [0.2, 0.8]])
    model.means_, model.covars_ = [[3.0], [1.0]], [[1.0], [1.0]]
    windows = sliding_window_view(series(200), 120)[::20]
    fitted = fit_many(model, windows)
    for one, X in zip(fitted, windows, strict=True):
        assert_same_fit(one, copy.deepcopy(model).fit(X))
    fitted[0].transmat_[0] = 0.5
    assert fitted[1].transmat_[0, 0] == model.transmat_[0, 0] == 0.9
    assert model.monitor_.iter == 0


def test_covariates_large_data_and_other_estimators():
    datasets, winds = [series(200), series(260, 1)], [series(200, 2), series(260, 3)]
    model = HMM(2, emissions.Gaussian(), random_state=0, n_jobs=2)
    for one, X, wind in zip(
        fit_many(model, datasets, covariates=winds), datasets, winds, strict=True
    ):
        assert_same_fit(one, copy.deepcopy(model).fit(X, covariates=wind))
    datasets.append(series(40_000))
    model = VariationalGaussianHMM(2, random_state=0)
    for one, X in zip(fit_many(model, datasets), datasets, strict=True):
        assert_same_fit(one, copy.deepcopy(model).fit(X))


def test_the_global_seed_decides_for_any_number_of_threads():
    datasets, results = [series(n, n) for n in (100, 40_000, 300, 200)], []
    for n_jobs in (1, 3):
        np.random.seed(0)
        results.append(fit_many(GaussianHMM(2, n_jobs=n_jobs), datasets))
    for pair in zip(*results, strict=True):
        assert_same_fit(*pair)


def test_subclasses_keep_their_fit_and_their_hooks():
    class Marked(GaussianHMM):
        def fit(self, X, lengths=None):
            self.n_rows_ = len(X)
            return super().fit(X, lengths)

    class Clipped(GaussianHMM):
        def _do_mstep(self, stats):
            super()._do_mstep(stats)
            self.means_ = self.means_.clip(1, 3)

    datasets = [series(100), series(140)]
    assert [one.n_rows_ for one in fit_many(Marked(2), datasets)] == [100, 140]
    for one in fit_many(Clipped(2, random_state=0), datasets):
        assert sorted(one.means_.ravel()) == [1, 3]


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_the_first_bad_data_set_is_named(n_jobs):
    datasets = [series(100), series(100), [1.0, np.inf], "text", series(100)]
    with pytest.raises(ValueError, match=r"^datasets\[2\]: .*inf"):
        fit_many(GaussianHMM(2, n_jobs=n_jobs), datasets)


@pytest.mark.parametrize(
    ("datasets", "covariates", "cause"),
    [
        (pd.DataFrame({"a": [1.0, 2.0]}), None, "is a DataFrame"),
        ({"a": [1.0, 2.0]}, None, "is a dict"),
        (3, None, "one item for each fit"),
        ([series(50)] * 2, [series(50)], "2 datasets, but covariates for 1"),
        ([series(50)] * 2, iter([series(50)]), r"ended before datasets\[1\]"),
        (iter([series(50)]), [series(50)] * 2, "more items"),
    ],
)
def test_what_is_no_batch_is_refused(datasets, covariates, cause):
    with pytest.raises(ValueError, match=cause):
        fit_many(HMM(2, emissions.Gaussian(), n_init=1), datasets, covariates=covariates)


def test_no_data_sets_give_no_models():
    assert fit_many(GaussianHMM(2), []) == []


def test_a_generator_has_few_data_sets_alive():
    alive, most = [], 0

    def windows():
        nonlocal most
        for seed in range(30):
            gc.collect(0)
            X = series(200, seed)[:, None].copy()
            alive.append(weakref.ref(X))
            most = max(most, sum(each() is not None for each in alive))
            yield X

    gc.disable()
    try:
        fitted = fit_many(GaussianHMM(2, n_jobs=2), windows())
    finally:
        gc.enable()
    assert len(fitted) == 30
    assert most <= 6


def test_one_warning_names_the_data_sets():
    with pytest.warns(ConvergenceWarning, match=r"datasets\[4\] and 3 more") as caught:
        fit_many(GaussianHMM(2, n_iter=2, tol=0, n_init=1), [series(100, s) for s in range(8)])
    assert len(caught) == 1
    with pytest.warns(SpareStateWarning, match=r"in datasets\[1\]$"):
        fit_many(fasthmm.PoissonHMM(2, random_state=0), [[1] * 9 + [30] * 9, [4, 5, 6] * 9])


def test_verbose_shows_one_bar(capsys):
    fitted = fit_many(GaussianHMM(2, verbose=True), [series(100)] * 3)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1
    assert "3/3" in shown
    assert fitted[0].verbose and fitted[0].monitor_.verbose


def test_ctrl_c_ends_all_threads(request):
    # A shell starts a background job with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    n_begun = 0

    def many():
        nonlocal n_begun
        while (n_begun := n_begun + 1) < 500:
            if n_begun == 5:
                signal.raise_signal(signal.SIGINT)
            yield series(3000)

    with pytest.raises(KeyboardInterrupt):
        fit_many(GaussianHMM(2, n_jobs=2), many())
    assert n_begun < 50
    assert len(fit_many(GaussianHMM(2, n_jobs=2), [series(100)] * 3)) == 3
