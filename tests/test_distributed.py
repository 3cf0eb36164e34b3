import copy
import logging
import os
import signal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError

from fasthmm import HMM, emissions, hmm
from fasthmm._engine import ImpossibleSequence
from fasthmm._fit.monitor import ConvergenceMonitor

dask = pytest.importorskip("dask")
db = pytest.importorskip("dask.bag")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def bag_of(*partitions):
    return db.from_delayed([dask.delayed(list(part), traverse=False) for part in partitions])


def split(sequences):
    """Unequal partitions, with empty ones at the start and in the middle."""
    return bag_of([], sequences[:1], sequences[1:4], [], sequences[4:])


def gaussian(**settings):
    model = hmm.GaussianHMM(3, "full", init_params="", n_iter=6, tol=0, **settings)
    model.startprob_ = np.array([0.5, 0.3, 0.2])
    model.transmat_ = 0.85 * np.eye(3) + 0.05
    model.means_ = np.array([[0.0, 0], [3, 0], [0, 3]])
    model.covars_ = np.tile(np.eye(2), (3, 1, 1))
    return model


def walks(n_sequences=9, length=300):
    return [gaussian().sample(length + 7 * seed, seed)[0] for seed in range(n_sequences)]


def words(seed, alphabet, length=60):
    return np.random.default_rng(seed).choice(list(alphabet), length)


def assert_same_fit(remote, local):
    expected = local._model().values()
    for name, value in remote._model().values().items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-10, atol=1e-10, err_msg=name)
    np.testing.assert_allclose(remote.monitor_.history, local.monitor_.history, rtol=1e-10)


def assert_agree(model, sequences, local_input=None):
    local_input = sequences if local_input is None else local_input
    remote, local = copy.deepcopy(model).fit(split(sequences)), model.fit(local_input)
    assert_same_fit(remote, local)
    assert remote.score(split(sequences)) == pytest.approx(local.score(local_input), rel=1e-10)
    paths = local.predict(split(sequences)).compute(scheduler="sync")
    assert list(map(len, paths)) == list(map(len, sequences))
    np.testing.assert_array_equal(np.concatenate(paths), local.predict(local_input))
    return remote, local


@pytest.mark.parametrize("scheduler", [None, "sync", "threads"])
def test_presets_agree_with_a_local_fit(scheduler):
    with dask.config.set(scheduler=scheduler):
        assert_agree(gaussian(), walks())


@pytest.mark.parametrize("length", [20, 300, 30_000])
def test_automatic_starts_agree_with_a_local_fit(length):
    assert_agree(hmm.GaussianHMM(3, n_iter=4, tol=0, random_state=0), walks(7, length))


def test_many_partitions_are_added_in_a_tree():
    sequences = walks(40, 20)
    assert_same_fit(gaussian().fit(bag_of(*([s] for s in sequences))), gaussian().fit(sequences))
    sequences[37][2, 1] = np.inf
    with pytest.raises(ValueError, match=r"row 2, column 1 of sequence 37$"):
        gaussian().score(bag_of(*([s] for s in sequences)))


@pytest.mark.parametrize("n_rows", [100, 513, 20_000, 20_001, 20_002])
@pytest.mark.parametrize("family", [emissions.Gaussian(), emissions.Autoregressive()])
def test_samples_and_floors_are_those_of_the_joined_data(n_rows, family):
    rng = np.random.default_rng(n_rows)
    X = np.column_stack([rng.normal(size=n_rows).cumsum(), np.zeros(n_rows)])
    X[-4, 1] = 7  # In rows that evenly spaced ones miss.
    X[-5, 0] = 0 if family.n_lags else np.nan
    sequences = np.array_split(X, 9)
    model = HMM(2, family)
    remote, representative = model._prepare(split(sequences), None, None)
    local, whole = model._prepare(sequences, None, None)
    np.testing.assert_array_equal(remote.template.emission._floor, local.template.emission._floor)
    for name in ("low", "high", "has_missing"):
        assert getattr(representative.data, name) == getattr(whole.data, name)
    ours, theirs = (fit.source.sample(3000, np.random.default_rng(0)) for fit in (remote, local))
    np.testing.assert_array_equal(ours.data.values, theirs.data.values)
    np.testing.assert_array_equal(ours.data.bounds, theirs.data.bounds)


@pytest.mark.parametrize("min_count", [None, 12])
@pytest.mark.parametrize(
    "hold",
    [np.asarray, pd.Series, pl.Series, lambda x: pd.Series(x, dtype="category")],
    ids=["numpy", "pandas", "polars", "categorical"],
)
def test_symbols_are_learnt_across_partitions(hold, min_count):
    alphabets = ["xy", "yb", "bc", "xy", "ab", "xa"]
    sequences = [hold(words(seed, letters)) for seed, letters in enumerate(alphabets)]
    sequences += [hold(np.array(list("xqqzz")))]
    sequences[:0] = [hold(np.array(list("q" * 10)))]  # Common enough only in the whole bag.
    model = hmm.CategoricalHMM(2, n_iter=3, random_state=0, min_count=min_count)
    remote, local = assert_agree(model, sequences)
    assert remote.symbols_.tolist() == local.symbols_.tolist()
    assert "q" in remote.symbols_
    assert ("z" in remote.symbols_) == (min_count is None)


def test_the_alphabet_reaches_the_largest_symbol_of_any_partition():
    sequences = [np.random.default_rng(seed).integers(3, size=900) for seed in range(6)]
    sequences[-1][-2] = 11
    remote, _ = assert_agree(hmm.CategoricalHMM(2, n_iter=2, random_state=0), sequences)
    assert remote.emissionprob_.shape == (2, 12)


def test_columns_are_matched_by_name_across_partitions():
    frames = [pd.DataFrame(x, columns=["u", "v"]) for x in walks()]
    frames[4:] = [frame[["v", "u"]] for frame in frames[4:]]
    remote, _ = assert_agree(hmm.GaussianHMM(2, n_iter=3, random_state=0), frames)
    assert remote.feature_names_in_.tolist() == ["u", "v"]


@pytest.mark.parametrize("hold", [np.asarray, list, pd.Series, lambda x: x[:, None].tolist()])
def test_a_flat_item_is_a_sequence_of_one_column(hold):
    columns = [x[:, :1] for x in walks(6, 40)]
    model = hmm.GaussianHMM(2, n_iter=3, random_state=0)
    assert_agree(model, [hold(x[:, 0]) for x in columns], columns)


def test_predict_is_lazy_and_keeps_the_model_of_its_call():
    sequences, loaded, model = walks(), [], gaussian()

    def load(index):
        loaded.append(index)
        yield sequences[index]

    bag = db.range(9, npartitions=9).map_partitions(lambda part: load(next(iter(part))))
    paths, expected = model.predict(bag), model.predict(sequences[0])
    model.means_[:] = model.means_[::-1]
    assert loaded == []
    with dask.config.set(scheduler="sync"):
        np.testing.assert_array_equal(paths.take(1)[0], expected)
    assert loaded == [0]


def test_predict_loads_each_partition_once_when_they_are_read_in_turn():
    sequences, loaded, model = walks(20, 10), [], gaussian()

    def load(index):
        loaded.append(index)
        return sequences[index]

    paths = model.predict(db.range(20, npartitions=20).map(load))
    for sequence, part in zip(sequences, paths.to_delayed(), strict=True):
        np.testing.assert_array_equal(part.compute(scheduler="sync"), [model.predict(sequence)])
    assert loaded == list(range(20))


def named(call, index):
    """What an error calls a sequence in the last partition of `split`."""
    return f"sequence {index - 4} of partition 4" if call == "predict" else f"sequence {index}"


CALLS = {
    "fit": lambda model, bag: model.fit(bag),
    "score": lambda model, bag: model.score(bag),
    "predict": lambda model, bag: model.predict(bag).compute(scheduler="sync"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.array([[0, 0], [0, np.inf]]), r"inf at row 1, column 1 of {}$"),
        (np.zeros((0, 2)), "{} is empty"),
        (np.zeros((5, 3)), "{} has 3 columns"),
        ("text", "{} is of type str"),
    ],
)
def test_a_bad_sequence_is_named_by_its_place_in_the_bag(call, bad, message):
    sequences, model = walks(), gaussian()
    sequences[6] = bad
    with pytest.raises(ValueError, match=message.format(named(call, 6))):
        CALLS[call](model, split(sequences))
    np.testing.assert_array_equal(model.means_, gaussian().means_)


@pytest.mark.parametrize("call", CALLS)
def test_a_partition_of_another_width_is_named(call):
    where = "sequence 0 of partition 1" if call == "predict" else "sequence 9"
    with pytest.raises(ValueError, match=f"{where}.* 3 columns|3 columns.*{where}"):
        CALLS[call](gaussian(), bag_of(walks(), [np.zeros((5, 3))]))


def test_symbols_that_the_model_rules_out_are_located():
    model = hmm.CategoricalHMM(1, init_params="")
    model.startprob_, model.transmat_, model.emissionprob_ = [1.0], [[1.0]], [[0.5, 0.5, 0]]
    sequences = [np.zeros(10, int) for _ in range(8)]
    sequences[5][3] = 2
    assert model.score(split(sequences)) == -np.inf
    for call in ("fit", "predict"):
        with pytest.raises(ImpossibleSequence, match=f"^{named(call, 5)} has .* at step 3, where"):
            CALLS[call](model, split(sequences))
    sequences[5][3] = 9
    for name, call in CALLS.items():
        with pytest.raises(ValueError, match=f"9 at row 3, column 0 of {named(name, 5)}$"):
            call(model, split(sequences))


def test_what_a_bag_cannot_take_is_refused():
    bag = split(walks())
    for name in ("lengths", "states", "sample_weight", "covariates"):
        with pytest.raises(ValueError, match=f"{name} must be None when X is a Dask bag"):
            gaussian().fit(bag, **{name: [1]})
    with pytest.raises(ValueError, match="out must be None"):
        gaussian().predict(bag, out=np.empty(3, int))
    for method in ("predict_proba", "decode", "partial_fit"):
        with pytest.raises(ValueError, match="only fit, score, aic, predict"):
            getattr(gaussian(), method)(bag)
    for call in ("fit", "score"):
        with pytest.raises(ValueError, match="the bag has no sequences"):
            CALLS[call](gaussian(), bag_of([], []))
    with pytest.raises(NotFittedError):
        hmm.GaussianHMM(2).predict(bag)


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


class Watching(ConvergenceMonitor):
    """Calls `action` between iterations."""

    def __init__(self, action):
        super().__init__(tol=0, n_iter=6, verbose=False)
        self.action = action

    def report(self, log_prob):
        super().report(log_prob)
        self.action(self.iter)


def test_a_cluster_agrees_with_a_local_fit(client):
    sequences = walks(7, 2000)
    _, local = assert_agree(hmm.GaussianHMM(3, n_iter=4, tol=0, random_state=0), sequences)
    paths = local.predict(split(sequences)).compute()
    np.testing.assert_array_equal(np.concatenate(paths), local.predict(sequences))
    sequences[5][4, 0] = np.inf
    with pytest.raises(ValueError, match="row 4, column 0 of sequence 5"):
        local.fit(split(sequences))


def test_data_is_loaded_once_and_stays_on_the_workers(client, tmp_path):
    def load(seed):
        with (tmp_path / "loads").open("a") as log:
            log.write(".")
        return np.random.default_rng(seed).normal(size=(50_000, 2))

    def count_bytes_sent(dask_worker):
        return sum(transfer["total"] for transfer in dask_worker.transfer_outgoing_log)

    sent, model = [], gaussian()
    model.monitor_ = Watching(lambda _: sent.append(sum(client.run(count_bytes_sent).values())))
    model.fit(db.range(4, npartitions=4).map(load))
    assert (tmp_path / "loads").read_text() == "...."
    assert 0 < sent[-1] - sent[0] < load(0).nbytes


def test_killing_a_worker_changes_nothing(client):
    bag = db.from_sequence(walks(8), npartitions=8)
    undisturbed, model, killed = gaussian().fit(bag), gaussian(), []

    def kill(iteration):
        if iteration == 2:
            held = client.has_what()
            address = max(held, key=lambda worker: len(held[worker]))
            assert any("fasthmm-read" in str(key) for key in held[address])
            (nanny,) = (n for n in client.cluster.workers.values() if n.worker_address == address)
            killed.append(address)
            os.kill(nanny.pid, signal.SIGKILL)

    model.monitor_ = Watching(kill)
    model.fit(bag)
    assert killed[0] not in client.nthreads()
    assert model.monitor_.history == undisturbed.monitor_.history
    for name, value in model._model().values().items():
        np.testing.assert_array_equal(value, undisturbed._model().values()[name])


def test_a_value_that_a_family_cannot_adapt_to_is_located():
    sequences = walks(9, 3000)
    sequences[7][1234, 1] = 1e200
    with pytest.raises(ValueError, match=r"column 1 .row 1234 of sequence 7"):
        gaussian().fit(split(sequences))
