"""Saved files: what comes back, and what is refused."""

import json
import os
import pickle
import stat
import struct
import sys
import zlib
from collections import OrderedDict, deque
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fasthmm import HMM, CategoricalHMM, GaussianHMM, load
from fasthmm.base import ConvergenceMonitor
from fasthmm.emissions import Gaussian

X = np.random.default_rng(0).normal(size=(120, 2)) + np.repeat([0, 4, 0], 40)[:, None]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.hmm"


@pytest.fixture
def model():
    return GaussianHMM(2, random_state=0, n_init=1).fit(X)


def reloaded(model, path, **options):
    model.save(path)
    return load(path, **options)


def take_apart(path):
    """A reader that follows docs/saving.md."""
    content = path.read_bytes()
    size = struct.unpack_from("<Q", content, 12)[0]
    return json.loads(content[36 : 36 + size]), content[36 + size :]


def write(path, document, arrays=b"", version=1, claimed=None):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    sizes = len(text), claimed or len(arrays)
    fields = struct.pack("<8sIQQI", b"\x89fasthmm", version, *sizes, zlib.crc32(text + arrays))
    path.write_bytes(fields + struct.pack("<I", zlib.crc32(fields)) + text + arrays)


def test_columns_monitor_and_counts_come_back(path):
    frame = pd.DataFrame(X, columns=["é\n", 7])
    model = GaussianHMM(2, "tied", random_state=0).fit(frame)
    model.startprob_ = np.array([1.0, 0.0])  # A zero that the fit was free to choose.
    model.monitor_.tol = 0.5
    back = reloaded(model, path)
    assert back.score(frame.iloc[:, ::-1]) == model.score(frame)
    assert back.aic(frame) == model.aic(frame)
    assert vars(back.monitor_) == vars(model.monitor_)
    assert back.set_params(n_iter=7).monitor_.n_iter == 7


@pytest.mark.parametrize(
    "symbols", [list("abca"), [b"a", b"b"], ["a", "a\0"], pd.Categorical([3.5, 1.0, 3.5])]
)
def test_symbols_come_back(symbols, path):
    model = CategoricalHMM(1).fit(symbols)
    back = reloaded(model, path)
    assert_array_equal(back.symbols_, model.symbols_, strict=True)
    assert back.score(symbols) == model.score(symbols)
    assert back.get_params()["n_features"] is None


def test_an_unfitted_model_keeps_its_settings(path):
    model = HMM(3, Gaussian(covariance_type="full"), tol=-np.inf, transmat_prior=[1, 2.0, 3])
    assert repr(reloaded(model, path)) == repr(model)


@pytest.mark.parametrize("style", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_sparse_matrices_keep_their_class(layout, style, model, path):
    model.transmat_ = getattr(sparse, f"{layout}_{style}")(np.array([[0.9, 0.1], [0, 1]]))
    back = reloaded(model, path)
    assert type(back.transmat_) is type(model.transmat_)
    assert back.score(X) == model.score(X)


@pytest.mark.parametrize(
    "source",
    [
        2**70,
        np.int32(3),
        np.random.SeedSequence([1, 2], spawn_key=(4,)),
        np.random.RandomState(1),
        np.random.RandomState(np.random.PCG64(1)),
        np.random.PCG64DXSM(1),
        np.random.default_rng(1),
        *(np.random.Generator(getattr(np.random, n)(1)) for n in ("MT19937", "Philox", "SFC64")),
    ],
    ids=lambda source: type(source).__name__,
)
def test_random_states_go_on_where_they_were(source, model, path):
    model.random_state = source
    model.sample(3)
    back = reloaded(model, path)
    assert type(back.random_state) is type(source)
    assert_array_equal(back.sample(9)[0], model.sample(9)[0])
    if isinstance(source, np.random.Generator):
        assert back.random_state.spawn(1)[0].random() == source.spawn(1)[0].random()


def test_attributes_that_users_add_come_back(model, path):
    plain = {(1, "a"): [None, True, -0.0, 5e-324, np.inf], "b": {3}, 2: (b"\0", range(4))}
    model.notes = plain | {"c": deque([1.5], 3), "d": np.float32(0.1), "e": np.str_("")}
    model._dates = np.array([["2020-01-01"], ["NaT"]], ">M8[D]")
    back = reloaded(model, path)
    assert repr(back.notes) == repr(model.notes)
    assert_array_equal(back._dates, model._dates, strict=True)
    assert back.means_.flags.writeable


def test_frames_given_as_parameters_come_back_as_arrays(model, path):
    model.transmat_ = pd.DataFrame(model.transmat_)
    assert reloaded(model, path).score(X) == model.score(X)


@pytest.mark.parametrize("value", [len, OrderedDict(), np.ma.array([1]), pd.Series([1])])
def test_what_a_file_cannot_hold_is_refused(value, model, path):
    model.extra = {"key": value}
    with pytest.raises(ValueError, match=r"cannot save model\.extra\['key'\], of type"):
        model.save(path)
    assert not list(path.parent.iterdir())


def test_an_invalid_or_circular_model_is_not_saved(model, path):
    model.itself = model
    with pytest.raises(ValueError, match="contains itself"):
        model.save(path)
    model.itself, model.startprob_ = None, [0.5, 0.6]
    with pytest.raises(ValueError, match="startprob_ must sum to 1"):
        model.save(path)


@dataclass(eq=False)
class Tagged(Gaussian):
    tag: str = ""


class Patient(ConvergenceMonitor):
    pass


class Doubled(HMM):
    def __init__(self, half, **settings):
        super().__init__(2 * half, **settings)
        self._half = half


def test_own_classes_must_be_listed(path):
    model = Doubled(1, emission=Tagged(tag="mine"), n_init=1)
    model.monitor_ = Patient(1e-3, 50, False)
    model.fit(X).save(path)
    with pytest.raises(ValueError, match=r"needs the class 'Tagged'.*classes="):
        load(path, classes=[Doubled, Patient])
    back = load(path, classes=[Doubled, Tagged, Patient])
    assert (type(back), type(back.emission_), type(back.monitor_)) == (Doubled, Tagged, Patient)
    assert (back._half, back.emission_.tag, back.score(X)) == (1, "mine", model.score(X))
    for bad in (Doubled, ["Doubled"]):
        with pytest.raises(ValueError, match="classes must be a list of classes"):
            load(path, classes=bad)


def test_a_namesake_never_becomes_the_built_in_class(path):
    namesake = type("GaussianHMM", (GaussianHMM,), {})
    assert type(reloaded(namesake(2), path, classes=[namesake])) is namesake
    with pytest.raises(ValueError, match="needs the class"):
        load(path)
    with pytest.raises(ValueError, match="two classes are called GaussianHMM"):
        load(path, classes=[namesake, type("GaussianHMM", (GaussianHMM,), {})])
    assert type(reloaded(GaussianHMM(2), path, classes=[namesake])) is GaussianHMM


def test_a_failed_write_leaves_the_old_file(model, path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    model.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*model\.hmm"):
        GaussianHMM(5).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")
def test_overwriting_keeps_links_and_permissions(model, path):
    path.touch(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    model.save(str(link))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
    assert load(path).score(X) == model.score(X)
    with pytest.raises(ValueError, match="regular file"):
        model.save(path.parent)


def test_every_truncation_and_every_damaged_byte_is_noticed(model, path):
    model.save(path)
    content = path.read_bytes()
    for at in range(len(content)):
        path.write_bytes(content[:at])
        with pytest.raises(ValueError, match="is truncated"):
            load(path)
        path.write_bytes(content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        with pytest.raises(ValueError, match="is corrupt" if at >= 8 else "is not a fasthmm"):
            load(path)
    path.write_bytes(content + b"\0")
    with pytest.raises(ValueError, match="is corrupt"):
        load(path)


def test_foreign_and_newer_files(model, path):
    path.write_bytes(pickle.dumps(model))
    with pytest.raises(ValueError, match="is not a fasthmm model"):
        load(path)
    write(path, {}, version=2)
    with pytest.raises(ValueError, match="newer fasthmm: it has format 2"):
        load(path)
    write(path, {}, claimed=2**60)
    with pytest.raises(ValueError, match="is truncated"):
        load(path)
    for document in (b"{", b"[" * 100_000, b"[]"):
        write(path, document)
        with pytest.raises(ValueError, match="is corrupt"):
            load(path)


def array(shape, dtype="<f8"):
    return {"array": {"shape": shape, "dtype": dtype, "offset": 0}}


HUGE = {"kind": "coo_array", "shape": [10**12] * 2, "data": array([0]), "row": [], "col": []}
SEED = {"kind": "SeedSequence", "seed": {"dict": [["entropy", 1], ["pool_size", 10**9]]}}


@pytest.mark.parametrize(
    ("section", "name", "value", "message"),
    [
        (None, "class", "FutureHMM", "newer fasthmm: this release lacks the class 'FutureHMM'"),
        (None, "builtin", False, "needs the class 'GaussianHMM'"),
        ("settings", "future", 1, "newer fasthmm: this release lacks 'future'"),
        ("settings", "n_components", 10**12, "corrupt: startprob_ must have shape"),
        ("settings", "tol", array([10**9, 10**9]), "corrupt: an array of shape"),
        ("settings", "tol", array([-1]), "corrupt: an array claims the shape"),
        ("settings", "tol", array([10**12], "<U0"), "corrupt: an array claims the dtype"),
        ("settings", "tol", array([1], "|O8"), "corrupt: an array claims the dtype"),
        ("settings", "tol", array([1]), "corrupt: .* not its own"),
        ("settings", "tol", {"sparse": HUGE}, "corrupt: a sparse matrix of 0 entries"),
        ("settings", "random_state", {"random": SEED}, "corrupt: a seed's pool_size"),
    ],
)
def test_sound_checksums_do_not_excuse_the_content(section, name, value, message, model, path):
    model.save(path)
    document, arrays = take_apart(path)
    document["object"].get(section, document["object"])[name] = value
    write(path, document, arrays)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_setting_that_the_file_lacks_takes_its_default(path):
    model = CategoricalHMM(1).fit([0, 1])
    model.save(path)
    document, arrays = take_apart(path)
    del document["object"]["settings"]["unknown_symbols"]
    write(path, document, arrays)
    assert load(path).get_params() == model.get_params()
