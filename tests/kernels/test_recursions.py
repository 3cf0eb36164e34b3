"""The array functions against their naive twins, on every route and in every semiring."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasthmm
from fasthmm._engine import plan, sweep
from fasthmm._engine.routes import Split
from tests.oracles import enumerate_paths, log, path_log_prob, sequence_slices, textbook


def make_chain(kind, n_states, n_rows, rng):
    start = rng.dirichlet(np.ones(n_states))
    dense = rng.dirichlet(np.ones(n_states), n_states)
    eye = np.eye(n_states)
    match kind:
        case "dense":
            return start, dense
        case "sticky":
            return start, 0.995 * eye + 0.005 * dense
        case "frozen":
            return start, eye + 1e-200 * dense
        case "left-to-right":
            matrix = 0.99 * eye + 0.01 * np.eye(n_states, k=1)
            return eye[0], matrix / matrix.sum(axis=1, keepdims=True)
        case "periodic":
            return start, np.roll(eye, 1, axis=1)
        case "sparse":
            return start, sparse.csr_array(0.6 * eye + 0.4 * np.roll(eye, 1, axis=1))
        case "holes":
            matrix = dense * (rng.random(dense.shape) < 0.6) + 0.1 * eye
            return start, matrix / matrix.sum(axis=1, keepdims=True)
        case "varying":
            return start, rng.dirichlet(np.ones(n_states), (n_rows, n_states))


KINDS = ["dense", "sticky", "frozen", "left-to-right", "periodic", "sparse", "holes", "varying"]


def assert_matches_textbook(start, transmat, log_emission, lengths=None):
    arguments = (start, transmat, log_emission, lengths)
    expected = textbook(*arguments)
    close = {"rtol": 0, "atol": 1e-12}
    log_close = {"rtol": 1e-13, "atol": 1e-11}

    forward = fasthmm.forward(*arguments)
    assert_allclose(forward.log_likelihood, expected.log_likelihood, **log_close)
    assert_allclose(forward.log_alpha, expected.log_alpha, **log_close)
    assert_allclose(forward.filtered, expected.filtered, **close)
    assert_allclose(fasthmm.backward(*arguments).log_beta, expected.log_beta, **log_close)

    slices = sequence_slices(len(log_emission), lengths)
    for pairwise in (False, True):
        result = fasthmm.forward_backward(*arguments, pairwise=pairwise)
        counts = result.transition_counts
        counts = counts.toarray() if sparse.issparse(transmat) else counts
        assert_allclose(result.log_likelihood, expected.log_likelihood, **log_close)
        assert_allclose(result.posteriors, expected.posteriors, **close)
        assert_allclose(counts, expected.pairwise.sum(axis=0), rtol=1e-10, atol=1e-11)
        firsts = expected.posteriors[[rows.start for rows in slices]]
        assert_allclose(result.start_counts, firsts.sum(axis=0), rtol=1e-10, atol=1e-11)
    assert_allclose(result.pairwise, expected.pairwise, **close)

    log_prob, path = fasthmm.viterbi(*arguments)
    assert_allclose(log_prob, expected.best_log_prob, **log_close)
    varying = np.ndim(transmat) == 3
    walked = [
        path_log_prob(
            start, transmat[rows] if varying else transmat, log_emission[rows], path[rows]
        )
        for rows in slices
    ]
    assert_allclose(walked, expected.best_log_prob, **log_close)


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks and tasks for little data."""
    monkeypatch.setattr(plan, "_CACHE_BYTES", 1)
    monkeypatch.setattr(plan, "_TASK_NANOSECONDS", 1e3)
    monkeypatch.setattr("fasthmm._engine.routes._MOST_ROWS", 0)
    monkeypatch.setattr(plan, "_STEPS_PER_BURN_IN", 1)
    monkeypatch.setattr("fasthmm._engine.window._SLICE_NANOSECONDS", 40)
    plan.even_plan.cache_clear()
    yield
    plan.even_plan.cache_clear()


def test_the_textbook_example():
    log_emission = log([[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]]).T[[2, 1, 0]]
    arguments = ([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], log_emission)
    result = fasthmm.forward(*arguments)
    assert_allclose(np.exp(result.log_alpha), [[0.3, 0.04], [0.0904, 0.0342], [0.007696, 0.028584]])
    assert_allclose(np.exp(result.log_likelihood), [0.03628])
    assert_array_equal(fasthmm.viterbi(*arguments).path, [0, 0, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_against_path_enumeration(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(12):
        n_states, n_rows = rng.integers(1, 4), rng.integers(1, 6)
        chain = make_chain(kind, n_states, n_rows, rng)
        log_emission = rng.normal(size=(n_rows, n_states)) * rng.choice([1, 30, 1000])
        expected = enumerate_paths(*chain, log_emission)
        result = fasthmm.forward_backward(*chain, log_emission, pairwise=True)
        assert_allclose(result.log_likelihood, [expected.log_likelihood], rtol=1e-12)
        assert_allclose(result.posteriors, expected.posteriors, atol=1e-11)
        assert_allclose(result.pairwise, expected.pairwise, atol=1e-11)
        best = fasthmm.viterbi(*chain, log_emission)
        assert_array_equal(best.path, expected.paths[expected.log_probs.argmax()])
        assert_allclose(best.log_prob, [expected.best_log_prob], rtol=1e-12)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["one", "ragged", "equal"])
@pytest.mark.parametrize("contrast", [0.3, 400])
def test_long_input(kind, layout, contrast):
    rng = np.random.default_rng(KINDS.index(kind))
    lengths = {"one": [3001], "ragged": [1, 1500, 2, *rng.integers(1, 90, 30)], "equal": [9] * 256}
    n_rows, n_states = sum(lengths[layout]), rng.integers(2, 8)
    # Of one sign, since sums that cancel from 1e5 to 10 have no thirteen digits to compare.
    log_emission = -abs(rng.normal(size=(n_rows, n_states))) * contrast
    assert_matches_textbook(*make_chain(kind, n_states, n_rows, rng), log_emission, lengths[layout])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", ["sticky", "frozen", "left-to-right", "periodic", "varying"])
@pytest.mark.parametrize("n_states", [2, 4, 7])
def test_transfer_matrices(kind, n_states, monkeypatch):
    monkeypatch.setattr(sweep, "_TRANSFER_FROM_ROWS", 0)
    monkeypatch.setattr(sweep, "first_burn_in", lambda *_: np.inf)
    rng = np.random.default_rng(n_states)
    lengths = [2500, 1, 602]
    log_emission = rng.normal(size=(sum(lengths), n_states)) * (0.1 if kind == "sticky" else 9)
    assert_matches_textbook(*make_chain(kind, n_states, sum(lengths), rng), log_emission, lengths)


@pytest.mark.parametrize("n_states", [1, 2, 3, 5, 9, 17, 26, 70])
@pytest.mark.parametrize("n_rows", [1, 7, 260])
def test_every_remainder_of_the_register_tiles(n_states, n_rows):
    rng = np.random.default_rng(n_states)
    chain = make_chain("dense", n_states, n_rows, rng)
    assert_matches_textbook(*chain, rng.normal(size=(n_rows, n_states)))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("blank", [150, 600, 5000])
def test_a_stretch_without_information_lengthens_the_burn_in_or_ends_in_a_scan(blank, monkeypatch):
    lengthened = []
    lengthen = Split._lengthen
    monkeypatch.setattr(Split, "_lengthen", lambda *args: lengthened.append(1) or lengthen(*args))
    rng = np.random.default_rng(blank)
    log_emission = rng.normal(size=(12_000, 2)) * 20
    log_emission[4000 : 4000 + blank] *= 1e-5
    assert_matches_textbook(*make_chain("sticky", 2, 0, rng), log_emission)
    assert lengthened


@pytest.mark.usefixtures("small_blocks")
def test_tied_paths_join_into_one():
    rng = np.random.default_rng(0)
    log_emission = log([[0.5, 0.5, 0.25], [0.25, 0.25, 0.5]])[rng.integers(2, size=5000)]
    transmat = np.array([[0, 2, 2], [2, 0, 2], [1, 1, 2]]) / 4
    assert_matches_textbook(np.full(3, 1 / 3), transmat, log_emission)


def unit_gaussians(data, means):
    return -0.5 * (np.subtract.outer(data, means) ** 2 + np.log(2 * np.pi))


def test_probability_that_underflows_and_matters_later():
    log_emission = unit_gaussians([0, 20, 20, 20, 20, 0, 0, 0, 0, 0, 0], [0, 20])
    chain = ([1, 0], [[0.9, 0.1], [0, 1]])
    assert fasthmm.forward(*chain, log_emission).log_likelihood == pytest.approx(-811.16, abs=0.005)
    assert_matches_textbook(*chain, log_emission)


def test_a_start_that_the_first_row_contradicts():
    result = fasthmm.forward([1, 0], [[0.9, 0.1], [0.1, 0.9]], unit_gaussians([40, 0, 0], [0, 40]))
    assert result.log_likelihood == pytest.approx(-802.9675, abs=5e-5)


def test_subnormal_probabilities_count():
    assert_matches_textbook(
        [1, 5e-324], [[1, 1e-320], [0, 1]], unit_gaussians([0, 50, 50], [0, 50])
    )


@pytest.mark.parametrize("outlier", [1e9, 1e20, 1e150])
def test_huge_outliers_leave_distributions(outlier):
    log_emission = -np.abs(np.subtract.outer([0, 1, 0, 1, 1], [0, 1])) * outlier**2 - 1.0
    result = fasthmm.forward_backward([1, 0], [[0.9, 0.1], [0, 1]], log_emission)
    assert_allclose(result.log_likelihood, -(outlier**2), rtol=1e-14)
    assert_allclose(result.posteriors.sum(axis=1), 1)
    assert result.transition_counts.max() <= 4


@pytest.mark.parametrize("n_rows", [9, 4000, 30_000])
@pytest.mark.parametrize("kind", ["dense", "periodic"])
def test_an_impossible_sequence_is_named_and_spares_the_others(n_rows, kind):
    rng = np.random.default_rng(0)
    chain, lengths = make_chain(kind, 2, 0, rng), [n_rows] * 3
    log_emission = rng.normal(size=(sum(lengths), 2))
    expected = fasthmm.forward(*chain, log_emission, lengths).log_likelihood * [1, np.nan, 1]
    log_emission[n_rows + 6] = -np.inf
    result = fasthmm.forward(*chain, log_emission, lengths)
    assert_allclose(result.log_likelihood, np.nan_to_num(expected, nan=-np.inf))
    assert not np.isnan(result.log_alpha).any() and not np.isnan(result.filtered).any()
    for function in (fasthmm.viterbi, fasthmm.forward_backward):
        with pytest.raises(ValueError, match=r"sequence 1 .* step 6 "):
            function(*chain, log_emission, lengths)


def test_the_first_entry_of_a_stack_is_unused():
    rng = np.random.default_rng(0)
    start, stack = make_chain("varying", 3, 20, rng)
    log_emission = rng.normal(size=(20, 3))
    expected = fasthmm.forward_backward(start, stack, log_emission, [8, 12], pairwise=True)
    stack[0], stack[8] = np.nan, np.inf
    result = fasthmm.forward_backward(start, stack, log_emission, [8, 12], pairwise=True)
    for got, wanted in zip(result, expected, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", ["dense", "sticky", "left-to-right"])
def test_the_thread_count_changes_no_bit(kind):
    rng = np.random.default_rng(0)
    arguments = (*make_chain(kind, 5, 0, rng), rng.normal(size=(30_000, 5)), [20_000, 10_000])
    for function in (fasthmm.forward, fasthmm.forward_backward, fasthmm.viterbi):
        alone = function(*arguments, n_jobs=1)
        for n_jobs in (2, 5):
            for got, wanted in zip(function(*arguments, n_jobs=n_jobs), alone, strict=True):
                assert_array_equal(got, wanted)


LEFT_TO_RIGHT = np.array([[0.98, 0.02, 0], [0, 0.98, 0.02], [0, 0, 1]])


def assert_same_results(got, expected):
    for name in ("log_likelihood", "posteriors", "pairwise"):
        assert_allclose(getattr(got, name), getattr(expected, name), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("huge", [1e6, 1e17, 1e300])
@pytest.mark.parametrize("form", [np.array, sparse.csr_array, lambda a: np.tile(a, (5, 1, 1))])
@pytest.mark.parametrize("ruled_out_by", ["the start", "a later row"])
def test_a_huge_density_where_no_path_goes_rounds_nothing(huge, form, ruled_out_by):
    chain, log_emission = ([1, 0, 0], form(LEFT_TO_RIGHT)), -np.random.default_rng(0).random((5, 3))
    if ruled_out_by == "the start":
        log_emission[0, 1:] = log_emission[1, 2] = huge
    else:
        log_emission[2, 2], log_emission[3, 2] = huge, -np.inf
    expected = enumerate_paths(*chain, log_emission)
    assert_same_results(fasthmm.forward_backward(*chain, log_emission, pairwise=True), expected)
    best = fasthmm.viterbi(*chain, log_emission)
    assert_array_equal(best.path, expected.paths[expected.log_probs.argmax()])
    assert_allclose(best.log_prob, expected.best_log_prob, rtol=1e-13)

    forward = fasthmm.forward(*chain, log_emission)
    log_beta = fasthmm.backward(*chain, log_emission).log_beta
    assert_allclose(forward.log_likelihood, expected.log_likelihood, rtol=1e-13)
    for t in range(5):
        past = enumerate_paths([1, 0, 0], LEFT_TO_RIGHT, log_emission[: t + 1])
        assert_allclose(forward.filtered[t], past.posteriors[-1], atol=1e-13)
        future = np.vstack([np.zeros(3), log_emission[t + 1 :]])
        for k in range(3):
            ending_here = np.logaddexp.reduce(past.log_probs[past.paths[:, -1] == k])
            assert_allclose(forward.log_alpha[t, k], ending_here, rtol=1e-13)
            with np.errstate(invalid="ignore"):
                from_here = enumerate_paths(np.eye(3)[k], LEFT_TO_RIGHT, future).log_likelihood
            assert_allclose(log_beta[t, k], from_here, rtol=1e-13, atol=1e-13)


def test_an_outlier_that_only_an_unreachable_state_explains_leaves_the_others_their_odds():
    log_emission = -np.random.default_rng(0).random((4, 3))
    log_emission[1] = 0
    expected = enumerate_paths([1, 0, 0], LEFT_TO_RIGHT, log_emission)
    log_emission[1, :2] = -1e17
    result = fasthmm.forward_backward([1, 0, 0], LEFT_TO_RIGHT, log_emission)
    assert_allclose(result.posteriors, expected.posteriors, atol=1e-13)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("huge", [1e6, 1e17, 1e308])
@pytest.mark.parametrize("route", ["whole", "split", "transfer", "scan"])
def test_huge_densities_where_no_path_goes_on_every_route(huge, route, monkeypatch):
    monkeypatch.setattr("fasthmm._engine.tables._WINDOW_ENTRIES", 500)
    if route in ("transfer", "scan"):
        monkeypatch.setattr(sweep, "_TRANSFER_FROM_ROWS", 0 if route == "transfer" else np.inf)
        monkeypatch.setattr(sweep, "first_burn_in", lambda *_: np.inf)
    # State 1 lasts one step, so the rows on both sides of a known 1 cannot have it.
    chain, lengths = ([0.5, 0.5], [[0.7, 0.3], [1, 0]]), [20] * 256 if route == "whole" else None
    plain = -np.random.default_rng(0).random((5120, 2))
    plain[5::20, 0] = -np.inf
    log_emission = plain.copy()
    log_emission[4::20, 1] = log_emission[6::20, 1] = huge
    expected = textbook(*chain, plain, lengths)
    result = fasthmm.forward_backward(*chain, log_emission, lengths, pairwise=True)
    assert_same_results(result, expected)
    best = fasthmm.viterbi(*chain, log_emission, lengths)
    assert_allclose(best.log_prob, expected.best_log_prob, rtol=1e-13)
    assert_array_equal(best.path, fasthmm.viterbi(*chain, plain, lengths).path)
    forward, known = fasthmm.forward(*chain, log_emission, lengths), np.arange(5120) % 20 != 4
    assert_allclose(forward.log_likelihood, expected.log_likelihood, rtol=1e-13)
    assert_allclose(forward.filtered[known], expected.filtered[known], atol=1e-13)
    assert_allclose(forward.log_alpha[known], expected.log_alpha[known], rtol=1e-13)
