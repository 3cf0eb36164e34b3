"""Saved models whose documents are edited, under checksums that are valid again."""

import copy
import json
import math
import warnings
from contextlib import suppress

import numpy as np

import fasthmm
from tests.saved_models import CLASSES, FOLDER, data
from tests.test_storage import take_apart, write

DELETE = object()
VALUES = [
    *(None, True, 0, -1, 1, 3, 10**12, 10**400, 0.5, -2.5, 1e308, "", "x", [], [0], [[1.0]]),
    *({"float": text} for text in ("nan", "inf")),
    *({tag: items} for tag in ("tuple", "set") for items in ([], ["x", "x"], [0, None])),
    *({"dict": pairs} for pairs in ([], [["x", 1]], [[-1, np.ones(2)]], [[10**12, np.ones(2)]])),
    {"range": [0, 10**12, 1]},
    [{"range": [0, 10**12, 1]}],
    {"slice": [0, 1, None]},
    {"bytes": "00"},
    {"deque": [["x"], 0]},
    *(np.array(items) for items in (1.0, [], [1, 2], [[0.5]], ["a", "a"], [True, False], [1j])),
    np.zeros((0, 10**12)),
    DELETE,
]
ARRAY_EDITS = [
    *(lambda a, fill=fill: np.full(a.shape, fill) for fill in (0.0, -1.0, np.nan, np.inf, 1e308)),
    *(lambda a, dtype=dtype: np.ones(a.shape, dtype) for dtype in ("?", "i8", "f2", ">f8", "U1")),
    lambda a: a[None],
    lambda a: a.ravel(),
    lambda a: np.atleast_1d(a)[1:],
    lambda a: np.atleast_1d(a)[..., :1],
    lambda a: np.atleast_1d(a).repeat(2, axis=-1),
    lambda a: a.tolist(),
]


def read(name):
    """A kept file's document, with its arrays in their places."""
    document, arrays = take_apart(FOLDER / f"{name}.hmm")

    def with_array(node):
        if "offset" not in (spec := node.get("array", {})):
            return node
        flat = np.frombuffer(arrays, spec["dtype"], math.prod(spec["shape"]), spec["offset"])
        return flat.reshape(spec["shape"])

    return json.loads(json.dumps(document), object_hook=with_array)


def save(path, document):
    arrays = bytearray()

    def set_apart(array):
        spec = {"shape": array.shape, "dtype": array.dtype.str, "offset": len(arrays)}
        arrays.extend(array.tobytes())
        return {"array": spec}

    write(path, json.dumps(document, default=set_apart).encode(), bytes(arrays))


def places(node, route=()):
    """The route to each part of a document, and the part."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*route, key), child
            yield from places(child, (*route, key))


def edited(document, route, value):
    parent = document = copy.deepcopy(document)
    for key in route[:-1]:
        parent = parent[key]
    if value is DELETE:
        del parent[route[-1]]
    else:
        parent[route[-1]] = value
    return document


def draw_edit(document, rng):
    """A route, and a stray value, another part of the document, or a changed array."""
    parts = list(places(document))
    (route, part), (_, other) = (parts[at] for at in rng.integers(len(parts), size=2))
    if isinstance(part, np.ndarray) and rng.random() < 0.6:
        return route, ARRAY_EDITS[rng.integers(len(ARRAY_EDITS))](part)
    return route, other if rng.random() < 0.15 else VALUES[rng.integers(len(VALUES))]


def load_and_use(name, path):
    """Whether the file loads. No step may raise anything but a ValueError."""
    try:
        model = fasthmm.load(path, classes=CLASSES)
    except ValueError:
        return False
    X, more = data(name)

    def refit():
        model.n_init, model.n_iter = 1, 2  # A file may ask for a long fit.
        model.fit(X, **more)

    def score():
        assert not math.isnan(model.aic(X, **more))

    uses = [
        score,
        model.summary,
        lambda: model.predict(X, **more),
        lambda: repr(model),
        lambda: model.sample(len(X), **more),
        lambda: model.save(path),
        lambda: copy.deepcopy(model).partial_fit(X[60:], **more),
        refit,
    ]
    for use in uses:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            use()
    return True
