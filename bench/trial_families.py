"""The true emissions of the trials: every built-in family, from states laid out at random."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import expit, softmax

from fasthmm import emissions as e


class Layout(NamedTuple):
    """Where the states lie, as `(K, D)` arrays in units of a typical standard deviation."""

    centres: np.ndarray
    spreads: np.ndarray
    useless: bool  # The last column is the same in every state.
    unit: float  # Of real columns.
    rng: np.random.Generator


def lay_out(
    n_states: int, width: int, separation: float, useless: bool, rng: np.random.Generator
) -> Layout:
    """The closest two states are `separation` apart, and the first lies at zero."""
    if width == 1:
        centres = rng.permutation(rng.uniform(1, 1.5, n_states).cumsum())[:, None]
    else:
        centres = max(rng.uniform(size=(20, n_states, width)), key=lambda c: pdist(c).min())
    centres = (centres - centres[0]) * separation / pdist(centres).min()
    spreads = np.exp(rng.uniform(-0.4, 0.4, centres.shape))
    if useless:
        centres, spreads = np.c_[centres, np.zeros(n_states)], np.c_[spreads, np.ones(n_states)]
    return Layout(centres, spreads, useless, 10 ** rng.uniform(-2, 1.5), rng)


def _covars(at: Layout, form: str, unit: float) -> np.ndarray:
    spreads, (n_states, width) = unit * at.spreads, at.spreads.shape
    if form in ("diag", "spherical"):
        return spreads**2 if form == "diag" else spreads[:, 0] ** 2
    loadings = at.rng.uniform(-0.9, 0.9, (n_states, width))
    loadings[:, -1] *= not at.useless
    correlations = np.where(np.eye(width), 1, loadings[:, :, None] * loadings[:, None])
    full = correlations * spreads[:, :, None] * spreads[:, None]
    return full if form == "full" else full[0]


def _gaussian(form: str) -> Callable[[Layout], Any]:
    return lambda at: e.Gaussian(at.unit * at.centres, _covars(at, form, at.unit), form)


def _variances(at: Layout) -> Any:
    return e.Gaussian(0 * at.centres, (at.unit * np.exp(0.3 * at.centres)) ** 2)


def _mixture(form: str) -> Callable[[Layout], Any]:
    def build(at: Layout) -> Any:
        (n_states, width), n_mix = at.centres.shape, int(at.rng.choice([2, 2, 3]))
        offsets = at.rng.normal(0, 2, (n_states, n_mix, width))
        offsets[..., -1] *= not at.useless
        covars = np.stack([_covars(at, form, at.unit) for _ in range(n_mix)], axis=1)
        weights = at.rng.dirichlet(np.full(n_mix, 5), n_states)
        means = at.unit * (2 * at.centres[:, None] + offsets)
        return e.GaussianMixture(weights, means, covars, n_mix, form)

    return build


def _student(at: Layout) -> Any:
    form = str(at.rng.choice(["diag", "full"]))
    dofs = at.rng.uniform(2.5, 10, len(at.centres))
    return e.StudentT(at.unit * at.centres, _covars(at, form, at.unit), dofs, form)


def _autoregression(stretch: float, offset: float) -> Callable[[Layout], Any]:
    def build(at: Layout) -> Any:
        (n_states, width), order = at.centres.shape, int(at.rng.integers(1, 4))
        coefficients = at.rng.uniform(-0.3, 0.3, (n_states, order, width, width))
        coefficients[:, 0] += at.rng.uniform(-0.5, 1, (n_states, 1, 1)) * np.eye(width)
        if at.useless:
            coefficients[..., -1] = coefficients[..., -1, :] = 0
        # Rows that sum to less than 1 in size keep the series stable however it switches.
        coefficients /= np.maximum(abs(coefficients).sum(axis=(1, 3), keepdims=True) / 0.95, 1)
        levels = at.unit * (stretch * at.centres + offset)
        intercepts = levels - np.einsum("klij,kj->ki", coefficients, levels)
        return e.Autoregressive(order, intercepts, coefficients, _covars(at, "full", at.unit))

    return build


def _gamma(at: Layout) -> Any:
    variation = at.rng.uniform(0.15, 0.5) / max(np.ptp(at.centres) / 12, 1)
    means = np.exp(variation * at.centres)
    return e.Gamma(means, means * variation * at.spreads)


def _von_mises(at: Layout) -> Any:
    n_states = len(at.centres)
    unit = min(2 * np.pi * (n_states - 1) / n_states / np.ptp(at.centres), 1)
    return e.VonMises(wrap(unit * at.centres), (unit * at.spreads) ** -2)


def _rates(at: Layout) -> np.ndarray:
    return (at.rng.uniform(0.3, 3) + (at.centres - at.centres.min(axis=0)) / 2) ** 2


def _categorical(at: Layout) -> Any:
    n_states = len(at.centres)
    n_symbols = int(at.rng.integers(n_states + 1, 4 * n_states + 8))
    concentration = np.full(n_symbols, 1.5 / pdist(at.centres).min())
    chances = 0.999 * at.rng.dirichlet(concentration, n_states) + 0.001 / n_symbols
    return e.Categorical(chances, n_symbols)


def _multinomial(at: Layout) -> Any:
    n_trials = int(at.rng.integers(5, 60))
    return e.Multinomial(softmax(at.centres * 2 / n_trials**0.5, axis=1), n_trials)


def wrap(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


class Part(NamedTuple):
    kind: str  # Of its columns.
    widths: tuple[int, ...]
    build: Callable[[Layout], Any]


_ANY, _SEVERAL = (1, 1, 2, 3, 6), (2, 3, 5)
PARTS = {
    "gaussian": Part("real", (1, 1, 1, 2, 3, 6, 12), _gaussian("diag")),
    "gaussian-full": Part("real", _SEVERAL, _gaussian("full")),
    "gaussian-tied": Part("real", _SEVERAL, _gaussian("tied")),
    "gaussian-spherical": Part("real", _SEVERAL, _gaussian("spherical")),
    "variance-only": Part("real", (1, 2, 3), _variances),
    "mixture": Part("real", (1, 2, 3), _mixture("diag")),
    "mixture-full": Part("real", (2, 3), _mixture("full")),
    "student": Part("real", _ANY, _student),
    "autoregressive": Part("lagged", (1, 1, 2), _autoregression(0.5, 0)),
    "autoregressive-far": Part("lagged", (1, 1, 2), _autoregression(20, 1000)),
    "log-normal": Part(
        "positive", _ANY, lambda at: e.LogNormal(0.2 * at.centres, _covars(at, "diag", 0.2))
    ),
    "gamma": Part("positive", (1, 1, 2, 3), _gamma),
    "von-mises": Part("angle", (1, 1, 2), _von_mises),
    "poisson": Part("count", _ANY, lambda at: e.Poisson(_rates(at))),
    "negative-binomial": Part(
        "count", _ANY, lambda at: e.NegativeBinomial(_rates(at) ** 1.5, 0.1 * at.spreads**3)
    ),
    "categorical": Part("symbol", (1,), _categorical),
    "multinomial": Part("shares", (3, 5, 10), _multinomial),
    "bernoulli": Part(
        "flag", (4, 8, 12), lambda at: e.Bernoulli(expit(2 * (at.centres - at.centres.mean(0)) - 1))
    ),
}
FAMILIES = {name: (name,) for name in PARTS} | {
    "independent-track": ("gamma", "von-mises"),
    "independent-mixed": ("gaussian", "poisson", "categorical"),
}


def pinned(family: Any, state: int, value: float) -> Any:
    """`family`, with a state that emits next to nothing but `value`."""
    values = {name: np.array(each) for name, each in family.values().items()}
    is_shared = getattr(family, "covariance_type", "") == "tied"
    for name, each in values.items():
        if name in ("means", "locations", "lambdas"):
            each[state] = np.log(value) if isinstance(family, e.LogNormal) else value
        elif name in ("covars", "dispersions", "concentrations") and not is_shared:
            each[state] *= 1e4 if name == "concentrations" else 1e-4
        elif name == "sds":
            each[state] = 1e-3 * value
    return family.with_values(values)


def unfitted(family: Any) -> Any:
    """The settings of `family`, without its parameters."""
    if isinstance(family, e.Independent):
        return e.Independent({key: unfitted(part) for key, part in family.parts.items()})
    if isinstance(family, e.Gamma):
        return e.Gamma(zero_mass=bool(np.any(family.zero_mass)))
    return replace(family, **dict.fromkeys(family.values()))


def spreads(family: Any) -> np.ndarray:
    """By state, or by component of each, and column: the standard deviation given the others.

    It is relative for positive data, and infinite for discrete data, which cannot collapse.
    """
    if isinstance(family, e.Independent):
        return np.hstack([spreads(part) for part in family.parts.values()])
    if isinstance(family, e.Gamma):
        return family.sds / family.means
    if isinstance(family, e.VonMises):
        return np.maximum(family.concentrations, 1e-12) ** -0.5
    values = family.values()
    if not hasattr(family, "covariance_type"):
        shape = np.shape(next(iter(values.values())))
        return np.full((shape[0], 1) if isinstance(family, e.Categorical) else shape, np.inf)
    centres = next(values[name] for name in ("means", "locations", "intercepts") if name in values)
    variances = np.asarray(values["covars" if "covars" in values else "dispersions"])
    if family.covariance_type in ("full", "tied"):
        variances = 1 / np.linalg.inv(variances).diagonal(axis1=-2, axis2=-1)
    elif family.covariance_type == "spherical":
        variances = variances[..., None]
    return np.broadcast_to(variances, centres.shape).reshape(-1, centres.shape[-1]) ** 0.5
