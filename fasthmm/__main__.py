"""The command `python -m fasthmm compile`, which fills the cache of compiled kernels ahead."""

import argparse
import contextlib
import inspect
import io
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fasthmm import HMM, emissions, left_to_right, transitions, vhmm
from fasthmm._inference import arrays
from fasthmm._simd import cache, compiler
from fasthmm._typing import Array

_STATE_COUNTS = (2, 3, 4, 5, 20)  # Chains of up to four states each have kernels of their own.
_COVARIANCE_TYPES = ("diag", "full", "spherical", "tied")
_N_ROWS = 240


def _tables(n_rows: int = _N_ROWS) -> dict[str, Array]:
    """Rows from three states, of each kind that some family takes."""
    rng = np.random.default_rng(0)
    levels = np.repeat(np.arange(n_rows) // 20 % 3, 2).reshape(n_rows, 2)
    reals, counts = rng.normal(3.0 * levels), rng.poisson(2 + 6 * levels)
    return {
        "reals": reals,
        "one real": reals[:, :1].copy(),
        "sizes": rng.gamma(4, 1 + 2 * levels),
        "counts": counts,
        "symbols": 2 * levels[:, :1] + rng.integers(3, size=(n_rows, 1)),
        "bits": rng.binomial(1, 0.1 + 0.4 * levels),
    }


def _forms(X: Array) -> Iterator[Array]:
    """The same rows with gaps, in single precision, and by columns as a DataFrame holds them."""
    gaps = X.astype(float)
    gaps[3::7] = gaps[5::11, 0] = np.nan
    yield from (X, gaps, X.astype(np.float32 if X.dtype.kind == "f" else np.int32))
    yield from (np.asfortranarray(X), X.astype(float))


def _query(model: Any, X: Array, lengths: Any = None, **covariates: Any) -> None:
    for method in (model.score, model.score_sequences, model.predict_proba, model.filter):
        method(X, lengths, **covariates)
    for algorithm in ("viterbi", "map"):
        model.decode(X, lengths, algorithm=algorithm, **covariates)
    model.sample_posterior(X, lengths, **covariates)


def _rarer_queries(model: Any, X: Array) -> None:
    stream = model.stream(lag=1)
    for call in (
        partial(model.decode_nbest, X, n=2),
        partial(model.forecast, X, steps=2, n_simulations=100),
        partial(model.pseudo_residuals, X),
        partial(model.sample, 10),
        *(partial(stream.update, rows) for rows in (X[:5], X[5], X[6])),
    ):
        with contextlib.suppress(ValueError, NotImplementedError):  # Not every family has each.
            call()


def _variants(kind: Any) -> list[Any]:
    if kind is emissions.Independent:
        return [kind({0: emissions.Gaussian(), 1: emissions.Gamma()})]
    settings = inspect.signature(kind).parameters
    shared = {"n_mix": 2} if "n_mix" in settings else {}
    if "covariance_type" in settings:
        return [kind(covariance_type=each, **shared) for each in _COVARIANCE_TYPES]
    return [kind(), kind(zero_mass=True)] if "zero_mass" in settings else [kind(**shared)]


def _family(kind: Any) -> None:
    """Fit and query a family on the first tables that it takes, in each form that it takes."""
    n_fitted = 0
    for family in _variants(kind):
        tables: list[Array] = []
        for table in _tables().values():
            with contextlib.suppress(ValueError):
                if len(tables) < 2:
                    _rarer_queries(HMM(3, family, random_state=0).fit(table), table)
                    tables.append(table)
        for X in (form for table in tables for form in _forms(table)):
            with contextlib.suppress(ValueError):
                _query(HMM(3, family, random_state=0, n_init=1, n_iter=5).fit(X), X)
                n_fitted += 1
    if not n_fitted:
        raise RuntimeError(f"{kind.__name__} takes none of the tables")


def _regressions() -> None:
    tables, covariates = _tables(), np.sin(np.arange(_N_ROWS))
    family: Any
    for family, name in [
        *((emissions.Gaussian(covariance_type=each), "reals") for each in _COVARIANCE_TYPES),
        *((emissions.StudentT(covariance_type=each), "reals") for each in ("diag", "full")),
        *((emissions.Poisson(zero_mass=each), "counts") for each in (False, True)),
        (emissions.NegativeBinomial(), "counts"),
        (emissions.Gamma(), "sizes"),
        (emissions.Bernoulli(), "bits"),
    ]:
        model = HMM(3, emissions.Regression(family, [0]), random_state=0)
        _query(model.fit(tables[name], covariates=covariates), tables[name], covariates=covariates)


def _chain(n_states: int) -> None:
    """The recursions differ with the number of states and the shape of the data."""
    short, long = _tables(), _tables(100_000)
    for family, name in [(emissions.Gaussian(), "reals"), (emissions.Categorical(), "symbols")]:
        HMM(n_states, family, random_state=0).fit(short[name])
        model = HMM(n_states, family, random_state=0, n_init=1, n_iter=5)
        for X, lengths in [(short[name], None), (long[name], None), (long[name], [50] * 2000)]:
            _query(model.fit(X, lengths), X, lengths)
        left_to_right(model)
        for X in (short[name], long[name][:5000]):
            _query(model.fit(X), X)
    chain = np.full(n_states, 1 / n_states), np.full((n_states, n_states), 1 / n_states)
    for function in (arrays.forward, arrays.backward, arrays.forward_backward, arrays.viterbi):
        function(*chain, np.zeros((_N_ROWS, n_states)))


def _other_models() -> None:
    tables, family = _tables(), emissions.Gaussian()
    X, covariates = tables["reals"], np.sin(np.arange(_N_ROWS))
    for n_states in _STATE_COUNTS[:-1]:
        model = HMM(n_states, family, random_state=0).fit(X, covariates=covariates)
        _query(model, X, covariates=covariates)
    chain, times = transitions.ContinuousTime(0), np.arange(_N_ROWS) + covariates
    model = HMM(3, family, transitions=chain, random_state=0).fit(X, covariates=times)
    _query(model, X, covariates=times)
    stays = transitions.SemiMarkov(emissions.NegativeBinomial())
    _query(HMM(3, family, transitions=stays, random_state=0).fit(X), X)
    _query(HMM(2, emissions.Autoregressive(form="mean"), random_state=0).fit(X), X)
    HMM(3, family, random_state=0, stationary=True).fit(X)
    HMM(3, family, random_state=0).partial_fit(X).partial_fit(X)
    vhmm.VariationalGaussianHMM(3, random_state=0).fit(X).score(X)
    vhmm.VariationalCategoricalHMM(3, random_state=0).fit(tables["symbols"])


def _steps() -> dict[str, Callable[[], None]]:
    bases = (emissions.Emission, emissions.CustomEmission)
    exported = {name: getattr(emissions, name) for name in emissions.__all__}
    return {
        **{f"{n_states} states": partial(_chain, n_states) for n_states in _STATE_COUNTS},
        **{name: partial(_family, kind) for name, kind in exported.items() if kind not in bases},
        "Regression": _regressions,
        "Other transitions, and online and variational fits": _other_models,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m fasthmm")
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser("compile", help="fill the cache of compiled kernels ahead")
    command.add_argument("families", nargs="*", help="only these, such as Poisson (default: all)")
    families, steps = parser.parse_args().families, _steps()
    if unknown := [name for name in families if name not in steps]:
        parser.error(f"{unknown[0]} is not a built-in family of fasthmm.emissions")
    if not (folder := cache.writable_folder()):
        sys.exit("No cache can be written. Set NUMBA_CACHE_DIR to a folder that is writable.")
    with contextlib.redirect_stderr(io.StringIO()):  # The progress below says as much.
        compiler.announce()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    names = families or list(steps)
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", end="", flush=True)
        start = time.perf_counter()
        steps[name]()
        print(f": {time.perf_counter() - start:.1f} s", flush=True)
    print(f"The cache is in {folder}")
    print("It is specific to this model of CPU. On another, kernels compile again on first use.")


if __name__ == "__main__":
    main()
