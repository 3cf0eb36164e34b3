"""One trial from a seed: a family, a chain, a size, and the traits that real data has."""

from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np

from bench.trial_families import FAMILIES, PARTS, lay_out, pinned, spreads, wrap
from fasthmm import HMM
from fasthmm import emissions as e

_CONTINUOUS = {"real", "lagged", "positive", "angle"}
_ALL = {part.kind for part in PARTS.values()}
# The kinds of column that can have each trait.
TRAITS = {
    "rare state": _ALL,  # Short visits, with 0.03% to 1% of the rows and at least 15.
    "episode": _ALL,  # One visit, with 0.2% to 3% of the rows and at least 15.
    "code": {"real", "positive", "count"},  # 9999 or -9999, alone or in runs.
    "ties": {"real", "positive", "angle"},  # A state emits one value, or does up to rounding.
    "rounding": _CONTINUOUS,
    "saturation": {"real", "lagged", "positive", "count"},
    "zeros": {"real", "angle", "count", "gamma"},  # At random rows, whatever the state.
    "outliers": {"real", "lagged", "positive", "count"},
    "useless column": _ALL - {"symbol", "shares"},  # Noise, a 0/1 flag or a constant.
    "gaps": _ALL,
    "trend": _CONTINUOUS,
    "short sequences": _ALL,
}
_CHAINS = ("sticky", "sticky", "fast", "cyclic", "uneven")
_ROWS_FOR_A_STATE = 50


@dataclass
class Trial:
    seed: int
    family: str
    traits: tuple[str, ...]
    description: str
    X: np.ndarray
    lengths: np.ndarray
    path: np.ndarray
    truth: HMM
    has_ties: bool  # In a continuous column.
    single_valued: np.ndarray  # The rows of true states that emit one value.
    useless: np.ndarray  # The columns that hold a flag or a constant.
    narrowest: np.ndarray  # By column, the spread below which a state has collapsed.


def model_of(family: Any, startprob: Any, transmat: Any, **settings: Any) -> HMM:
    model = HMM(len(startprob), family, init_params="", **settings)
    model.startprob_, model.transmat_ = startprob, transmat
    return model


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def count_rows(seed: int) -> int:
    """Log-uniform on each side of 20,000, with 3% of the trials above 200,000."""
    rng = np.random.default_rng([seed, 0])
    return round(_log_uniform(rng, *((100, 2e4) if rng.random() < 0.92 else (2e4, 1e6))))


def _transmat(chain: str, n_states: int, rng: np.random.Generator) -> np.ndarray:
    same, targets = np.eye(n_states), rng.dirichlet(np.full(n_states, 0.7), n_states) + 0.02
    stay = np.full(n_states, 1 - _log_uniform(rng, 0.01, 0.15))
    if chain == "fast":
        stay = rng.uniform(0.05, 0.6, n_states)
    elif chain == "cyclic":
        stay, targets = np.full(n_states, rng.uniform(0, 0.9)), np.roll(same, 1, axis=1) + 0.005
    elif chain == "uneven":
        stay = 1 - np.geomspace(0.01, 0.4, n_states)
        targets = targets * np.geomspace(5, 1, n_states)
    targets = targets * (1 - same)
    return np.diag(stay) + targets * ((1 - stay) / targets.sum(axis=1))[:, None]


def _walk(transmat: np.ndarray, n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A path with 20 rows or more in every state, and its chain, made to mix faster if need be."""
    n_states = len(transmat)
    while True:
        chain = model_of(e.Categorical(np.eye(n_states)), np.ones(n_states) / n_states, transmat)
        path = np.array(chain.sample(n_rows, random_state=rng)[1], np.int64)
        if np.bincount(path, minlength=n_states).min() >= 20:
            return path, transmat
        transmat = 0.99 * transmat + 0.01 / n_states


def _add_state(
    trait: str, path: np.ndarray, transmat: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Write the visits of one more state into `path`, and return the chain that has it."""
    n_rows, state = len(path), len(transmat)
    low, high = {"rare state": (3e-4, 0.01), "episode": (2e-3, 0.03), "code": (3e-4, 0.05)}[trait]
    total = max(round(n_rows * _log_uniform(rng, low, high)), 1 if trait == "code" else 15)
    length = total if trait == "episode" else min(int(rng.choice([1, 3, 10])), -(-total // 3))
    starts = rng.integers(n_rows - length, size=total // length)
    shares = np.bincount(path, minlength=state) + 1.0
    path[starts[:, None] + np.arange(length)] = state
    enter, leave = len(starts) / n_rows, min(1 / length, 0.99)
    grown = np.full((state + 1, state + 1), enter)
    grown[:state, :state] = transmat * (1 - enter)
    grown[state] = np.r_[leave * shares / shares.sum(), 1 - leave]
    return grown


@numba.njit
def _add_lags(X, path, coefficients):
    for t in range(coefficients.shape[1], len(X)):
        for lag, i, j in np.ndindex(coefficients.shape[1:]):
            X[t, i] += coefficients[path[t], lag, i, j] * X[t - 1 - lag, j]


def _emit(family: Any, path: np.ndarray, n_states: int, rng: np.random.Generator) -> np.ndarray:
    if isinstance(family, e.Autoregressive):
        path = np.r_[np.full(200, path[0]), path]  # To reach the first state's level.
        X = _emit(e.Gaussian(family.intercepts, family.covars, "full"), path, n_states, rng)
        _add_lags(X, path, family.coefficients)
        return X[200:]
    same, X = np.eye(n_states), np.empty((len(path), spreads(family).shape[1]))
    for state, count in zip(*np.unique(path, return_counts=True), strict=True):
        X[path == state] = model_of(family, same[state], same).sample(count, random_state=rng)[0]
    return X


def _distort(
    X: np.ndarray, kind: str, traits: set[str], spread: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, Any]:
    """`X` as an instrument records it, and the step of any rounding in the units of `spread`."""
    n_rows, step = len(X), 0.0
    if "trend" in traits:
        drift = np.linspace(-0.5, 0.5, n_rows)[:, None] * rng.uniform(1, 3) * spread
        X = X * np.exp(drift) if kind == "positive" else X + drift
    if "outliers" in traits:
        rows = rng.integers(n_rows, size=int(_log_uniform(rng, 1, 2 + n_rows / 200)))
        columns, sizes = rng.integers(X.shape[1], size=len(rows)), rng.uniform(5, 30, len(rows))
        if kind == "count":
            X[rows, columns] = ((X[rows, columns] + 1) * sizes).round()
        elif kind == "positive":
            X[rows, columns] *= sizes
        else:
            X[rows, columns] += rng.choice([-1, 1], len(rows)) * sizes * X.std(axis=0)[columns]
    if "saturation" in traits:
        X = np.minimum(X, np.quantile(X, rng.uniform(0.85, 0.99), axis=0, method="higher"))
    if "rounding" in traits and kind == "positive":
        grid = np.quantile(X, 0.1, axis=0) * spread * rng.uniform(0.2, 1)
        X = np.maximum((X / grid).round(), 1) * grid
    elif "rounding" in traits:
        step = spread * _log_uniform(rng, 0.3, 1.5 if kind == "angle" else 4)
        if kind == "angle":
            step = 2 * np.pi / np.ceil(2 * np.pi / step)
        X = (X / step).round() * step
    return wrap(X) if kind == "angle" else X, step


def _with_last_column(family: Any, mean: float, variance: float) -> Any:
    means, covars = family.means.copy(), family.covars.copy()
    means[..., -1] = mean
    covars[(..., -1) if family.covariance_type == "diag" else (..., -1, -1)] = variance
    return replace(family, means=means, covars=covars)


def _punch_gaps(X: np.ndarray, whole_rows: bool, rng: np.random.Generator) -> None:
    share, length = _log_uniform(rng, 0.02, 0.15), int(rng.choice([1, 1, 10]))
    shape = -(-len(X) // length), 1 if whole_rows or rng.random() < 0.5 else X.shape[1]
    is_missing = (rng.random(shape) < share).repeat(length, axis=0)[: len(X)]
    X[np.broadcast_to(is_missing, X.shape)] = np.nan


def draw(seed: int) -> Trial:
    """The trial of this seed. A rare state, an episode and a code each have a true state."""
    rng, n_rows = np.random.default_rng([seed, 1]), count_rows(seed)
    name, chain = str(rng.choice([*FAMILIES, "gaussian", "gaussian"])), str(rng.choice(_CHAINS))
    names = FAMILIES[name]
    possible = {p: {t for t in TRAITS if TRAITS[t] & {p, PARTS[p].kind}} for p in names}
    choices = sorted(set().union(*possible.values()))
    traits = tuple(sorted(map(str, rng.choice(choices, rng.choice([0, 1, 1, 2, 2, 3]), False))))
    added = [trait for trait in ("rare state", "episode", "code") if trait in traits]
    most = min(8, n_rows // _ROWS_FOR_A_STATE) - len(added)
    n_common = max(min(int(rng.choice([2, 2, 3, 3, 4, 4, 5, 6, 7, 8])), most), 2)
    n_states, separation = n_common + len(added), _log_uniform(rng, 1.5, 6)

    path, transmat = _walk(_transmat(chain, n_common, rng), n_rows, rng)
    for trait in added:
        transmat = _add_state(trait, path, transmat, rng)
    lengths = np.array([n_rows])
    if "short sequences" in traits:
        cuts = rng.integers(5, rng.choice([8, 20, 60]), n_rows // 5).cumsum()
        pieces = np.split(path, cuts[cuts <= n_rows - 5])
        pieces = [pieces[i] for i in rng.permutation(len(pieces))]
        path, lengths = np.concatenate(pieces), np.array([len(piece) for piece in pieces])

    parts, blocks, narrowest, useless, notes = {}, [], [], [], []
    has_ties, single_valued = False, np.zeros(n_rows, bool)
    for part in names:
        (kind, widths, build), own = PARTS[part], possible[part] & set(traits)
        is_widened = "useless column" in own and part == names[0]
        width = int(rng.choice(widths)) if len(names) == 1 else 1
        layout = lay_out(n_states, width, separation / len(names) ** 0.5, is_widened, rng)
        family = build(layout)
        spread = spreads(family)
        X, step = _distort(
            _emit(family, path, n_states, rng), kind, own, np.median(spread, axis=0), rng
        )
        narrowest.append(np.maximum(np.where(spread < np.inf, spread, 0).min(axis=0) / 5, step / 3))
        is_tied = bool(own & {"code", "ties", "rounding", "saturation"})
        if "zeros" in own:
            share = _log_uniform(rng, 0.02, 0.3)
            X[rng.random(n_rows) < share] = 0
            if part == "gamma":
                family = replace(family, zero_mass=np.full(family.means.shape, share))
            is_tied |= part != "gamma"
        code = -9999.0 if kind == "real" and rng.random() < 0.5 else 9999.0
        for trait, state, value in ("ties", 0, float(kind == "positive")), ("code", -1, code):
            if trait in own:
                family, rows = pinned(family, state, value), path == state % n_states
                error = rng.choice([0, 1e-13]) if trait == "ties" else 0
                X[rows] = value + error * rng.integers(-3, 4, X[rows].shape)
                single_valued |= rows
        useless += [False] * X.shape[1]
        if is_widened and kind == "real" and part not in ("gaussian-spherical", "student"):
            notes.append(form := str(rng.choice(["noise", "flag", "flag", "constant"])))
            if form != "noise":
                chance = rng.uniform(0.05, 0.5) if form == "flag" else 1.0
                X[:, -1] = rng.random(n_rows) < chance
                family = _with_last_column(family, chance, max(chance * (1 - chance), 1e-4))
                is_tied, useless[-1], narrowest[-1][-1] = True, True, 0.1
        has_ties |= is_tied and kind in _CONTINUOUS
        parts[tuple(range(len(useless) - X.shape[1], len(useless)))] = family
        blocks.append(X)

    X = np.hstack(blocks)
    if "gaps" in traits:
        _punch_gaps(X, name == "multinomial", rng)
    shares = np.bincount(path, minlength=n_states) + 1.0
    truth = model_of(
        e.Independent(parts) if len(parts) > 1 else family, shares / shares.sum(), transmat
    )
    description = ", ".join(
        [f"{name} K{n_states} D{X.shape[1]} {chain} {separation:.1f} apart", f"{n_rows:,} rows"]
        + [f"useless {notes[0]}" if t == "useless column" and notes else t for t in traits]
    )
    return Trial(
        *(seed, name, traits, description, X, lengths, path, truth, has_ties, single_valued),
        useless=np.array(useless),
        narrowest=np.concatenate(narrowest),
    )
