"""Slow, plain references: path enumeration, and the textbook recursions in logs."""

import itertools
from types import SimpleNamespace

import numpy as np


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))


def _log_transmats(transmat, n_steps):
    transmat = transmat.toarray() if hasattr(transmat, "toarray") else np.asarray(transmat)
    return np.broadcast_to(log(transmat), (n_steps, *transmat.shape[-2:]))


def path_log_prob(start, transmat, log_emission, path):
    """log p(x, path) of one sequence."""
    steps, path = np.arange(len(path)), np.asarray(path)
    log_transmat = _log_transmats(transmat, len(path))[steps[1:], path[:-1], path[1:]]
    return log(start)[path[0]] + log_transmat.sum() + np.asarray(log_emission)[steps, path].sum()


def enumerate_paths(start, transmat, log_emission):
    """Every quantity of one short sequence, by summing over all its paths."""
    n_steps, n_states = np.shape(log_emission)
    paths = np.array(list(itertools.product(range(n_states), repeat=n_steps)))
    log_probs = np.array([path_log_prob(start, transmat, log_emission, path) for path in paths])
    log_likelihood = np.logaddexp.reduce(log_probs)
    weights = np.exp(log_probs - log_likelihood)
    visits = np.eye(n_states)[paths]
    pairwise = np.zeros((n_steps, n_states, n_states))
    pairwise[1:] = np.einsum("p,pti,ptj->tij", weights, visits[:, :-1], visits[:, 1:])
    return SimpleNamespace(
        paths=paths,
        log_probs=log_probs,
        log_likelihood=log_likelihood,
        posteriors=np.einsum("p,ptk->tk", weights, visits),
        pairwise=pairwise,
        best_log_prob=log_probs.max(),
    )


def _softmax(logs, axis):
    weights = np.exp(logs - logs.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _one_sequence(start, log_transmat, log_emission):
    # Extended precision keeps the reference's own rounding below what the tests allow.
    emission, log_transmat = log_emission.astype(np.longdouble), log_transmat.astype(np.longdouble)
    alpha, beta = np.empty_like(emission), np.zeros_like(emission)
    alpha[0] = best = log(start) + emission[0]
    for t in range(1, len(emission)):
        alpha[t] = (
            np.logaddexp.reduce(alpha[t - 1][:, None] + log_transmat[t], axis=0) + emission[t]
        )
        best = (best[:, None] + log_transmat[t]).max(axis=0) + emission[t]
        beta[-t - 1] = np.logaddexp.reduce(log_transmat[-t] + emission[-t] + beta[-t], axis=1)
    total = np.logaddexp.reduce(alpha[-1])
    pairwise = np.zeros_like(log_transmat)
    pairwise[1:] = _softmax(
        alpha[:-1, :, None] + log_transmat[1:] + (emission + beta)[1:, None], (1, 2)
    )
    return {
        "log_likelihood": [total],
        "best_log_prob": [best.max()],
        "log_alpha": alpha,
        "log_beta": beta,
        "filtered": _softmax(alpha, 1),
        "posteriors": _softmax(alpha + beta, 1),
        "pairwise": pairwise,
    }


def sequence_slices(n_rows, lengths):
    bounds = np.cumsum([0, *([n_rows] if lengths is None else lengths)])
    return list(map(slice, bounds[:-1], bounds[1:]))


def textbook(start, transmat, log_emission, lengths=None):
    """The same quantities for long input, by one step after another."""
    log_transmat = _log_transmats(transmat, len(log_emission))
    slices = sequence_slices(len(log_emission), lengths)
    parts = [_one_sequence(start, log_transmat[rows], log_emission[rows]) for rows in slices]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return SimpleNamespace(**{name: value.astype(float) for name, value in joined.items()})
