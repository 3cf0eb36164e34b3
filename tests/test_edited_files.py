"""A file with valid checksums either loads as a model that works, or is refused."""

import numpy as np
import pytest

import fasthmm
from fasthmm._io import objects, records, validation
from tests import edited_files
from tests.saved_models import MODELS

SPAN = {"range": [0, 10**12, 1]}
INPUT, RUNNING = ("memory", "input", "record"), ("memory", "running", "record")


def test_all_that_a_model_remembers_has_a_check():
    assert validation._MEMORY.keys() == objects.MEMORY
    for kind, (_, fields) in records._RECORDS.items():
        assert validation._RECORD_FIELDS[kind].keys() == set(fields.split()) - {"divergence"}


@pytest.mark.parametrize(
    ("route", "value", "message"),
    [
        ((*INPUT, "symbols", "dict", 0, 1), SPAN, "'symbols' of the record 'input'"),
        ((*INPUT, "symbols", "dict", 0, 1), np.array(list("aacdefg")), "'symbols' of the"),
        ((*INPUT, "symbols", "dict", 0, 0), -1, "fields of the record 'input'"),
        ((*INPUT, "columns"), SPAN, "'columns' of the record 'input'"),
        ((*RUNNING, "n_batches"), 0, "'n_batches' of the record 'running'"),
        ((*RUNNING, "occupancy"), np.ones(3), "fields of the record 'running'"),
        (("memory", "input"), SPAN, "'input' of CategoricalHMM"),
        (("memory", "task"), "x", "'task' of CategoricalHMM"),
        (("attributes", "_last_fit"), SPAN, "cannot have the attribute '_last_fit'"),
        (("attributes", "transmat_"), [SPAN], "'transmat_' of CategoricalHMM is too large"),
        (("settings", "random_state"), [SPAN], "'random_state' of CategoricalHMM is too large"),
        (("attributes", "monitor_", "object", "attributes", "history"), SPAN, "'history' of"),
    ],
)
def test_a_refusal_names_the_part(route, value, message, tmp_path):
    document = edited_files.edited(edited_files.read("CategoricalHMM"), ("object", *route), value)
    edited_files.save(tmp_path / "model", document)
    with pytest.raises(ValueError, match=f"is corrupt: .*{message}"):
        fasthmm.load(tmp_path / "model")


@pytest.mark.parametrize("name", MODELS)
def test_drawn_edits_load_rightly_or_are_refused(name, tmp_path):
    document, path = edited_files.read(name), tmp_path / "model"
    edited_files.save(path, document)
    assert edited_files.load_and_use(name, path)
    rng, outcomes = np.random.default_rng(list(name.encode())), set()
    for _ in range(60):
        route, value = edited_files.draw_edit(document, rng)
        if "sums" in route and len(route) == route.index("sums") + 6:
            continue  # Only the next batch shows which statistics a family has.
        edited_files.save(path, edited_files.edited(document, route, value))
        outcomes.add(edited_files.load_and_use(name, path))
    assert outcomes == {False, True}
