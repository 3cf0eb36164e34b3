"""The built-in families' sums under the names that hmmlearn's hooks know, and back."""

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._engine import Statistics
from fasthmm._model.emission import Emission
from fasthmm._typing import Array
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.mixture import GaussianMixture
from fasthmm.emissions.multinomial import Multinomial
from fasthmm.emissions.poisson import Poisson


def named(family: Emission, sums: Statistics) -> dict[str, Array]:
    """New arrays. A family that hmmlearn lacks has none."""
    match family:
        case Categorical():
            return {"obs": sums["symbols"][:-1].T.copy()}
        case Multinomial():
            return {"obs": sums["features"][:, 0].copy()}
        case Poisson():
            events, rows = sums["features"].transpose(1, 0, 2)
            return {"post": rows.max(axis=1), "obs": events.copy()}
        case Gaussian():
            count, first, second = _about(sums["moments"], 0.0)
            stats = {"post": count, "obs": first, "obs**2": _diagonals(second).copy()}
            return stats | {"obs*obs.T": second} if family.has_matrices else stats
        case GaussianMixture():
            shape, kind = family.means.shape, family.covariance_type
            count, first, _ = _about(sums["moments"], 0.0)
            second = _about(sums["moments"], family.means.reshape(first.shape))[2]
            second = second.reshape(*shape, -1)
            if kind in ("tied", "spherical"):
                second = second.sum(axis=1 if kind == "tied" else 2)
            return {
                "post_mix_sum": count.reshape(shape[:2]),
                "post_sum": count.reshape(shape[:2]).sum(axis=1),
                "m_n": first.reshape(shape),
                "c_n": second.reshape(family.covars.shape),
            }
    return {}


def revised(family: Emission, sums: Statistics, stats: Statistics) -> Statistics:
    """`sums` as the named statistics have them, for when a hook has changed those."""
    match family:
        case Categorical():
            return sums | {"symbols": np.vstack([np.transpose(stats["obs"]), sums["symbols"][-1]])}
        case Multinomial() | Poisson():
            features = sums["features"].copy()
            features[:, 0] = stats["obs"]
            if isinstance(family, Poisson):
                features[:, 1] = stats["post"][:, None]
            return sums | {"features": features}
        case Gaussian():
            second = stats["obs*obs.T"] if family.has_matrices else stats["obs**2"][:, :, None]
            return sums | {"moments": _centred(stats["post"], stats["obs"], second, 0.0)}
        case GaussianMixture():
            (n_states, n_mix, size), second = family.means.shape, stats["c_n"]
            # Only the total over what shares a covariance counts, so it is shared out evenly.
            if family.covariance_type == "tied":
                second = second.repeat(n_mix, axis=0) / n_mix
            elif family.covariance_type == "spherical":
                second = second.repeat(size) / size
            count, centres = stats["post_mix_sum"], family.means.reshape(-1, size)
            second = second.reshape(n_states * n_mix, size, -1)
            moments = _centred(count.ravel(), stats["m_n"].reshape(-1, size), second, centres)
            return sums | {"moments": moments, "weights": np.array(count, np.float64)}
    return sums


def _diagonals(second: Array) -> Array:
    return second[:, :, 0] if second.shape[2] == 1 else second.diagonal(0, 1, 2)


def _squares(count: Array, offsets: Array, width: int) -> Array:
    others = offsets[:, :, None] if width == 1 else offsets[:, None]
    return count[:, None, None] * offsets[:, :, None] * others


def _about(moments: Moments, centres: Array | float) -> tuple[Array, Array, Array]:
    """The count, the sum, and the sum of squares about `centres`, as if no value were missing."""
    count, seen = moments.count.max(axis=1), np.where(moments.count > 0, moments.count, 1)
    scatter = moments.scatter * (count[:, None] / seen)[:, :, None]
    second = scatter + _squares(count, moments.mean - centres, scatter.shape[2])
    return count, count[:, None] * moments.mean, second


def _centred(count: Array, first: Array, second: Array, centres: Array | float) -> Moments:
    """The inverse of `_about`."""
    moments = Moments(*first.shape, full=second.shape[2] > 1)
    moments.count += count[:, None]
    moments.mean += first / np.where(count > 0, count, np.inf)[:, None]
    moments.scatter += second - _squares(count, moments.mean - centres, second.shape[2])
    return moments


def count_transitions(
    transmat: Array, log_densities: Array, log_alpha: Array, log_beta: Array
) -> Array:
    """Σξ over one sequence. Each row of the three tables may lack a constant."""
    before, after = np.asarray(log_alpha[:-1]), np.add(log_densities[1:], log_beta[1:])
    n_pairs, n_states = len(before), len(transmat)
    if not before.shape == after.shape == (n_pairs, n_states):
        raise ValueError(f"the lattices must have one shape, with {n_states} columns")
    if n_pairs == 0:
        return np.zeros(transmat.shape)
    # ξₜ ∝ αₜ₋₁(i) A(i, j) bₜ(j) βₜ(j) is the ξ of a sequence of two rows, with those densities.
    pairs = np.hstack([before, after]).reshape(-1, n_states)
    table = engine.Table(checks.read_log_densities(pairs, "the lattices", n_states))
    start, bounds = np.ones(n_states), np.arange(0, len(pairs) + 1, 2)
    problem = engine.Problem(start, engine.ConstantChain(transmat), table, bounds, n_jobs=1)
    return engine.expect(problem).chain["transitions"]
