import pytest

from fasthmm._inference import course, moves


@pytest.fixture(params=["whole", "in parts"])
def parts(request, monkeypatch):
    """Also with parts and kernel calls so small that tiny data needs several."""
    if request.param == "in parts":
        monkeypatch.setattr(course, "PART_ENTRIES", 1)
        monkeypatch.setattr(moves, "_CALL_WORK", 1)
