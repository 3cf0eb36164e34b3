import pytest

from fasthmm._inference import edges, filtering


@pytest.fixture(params=["whole", "in parts"])
def parts(request, monkeypatch):
    """Also with parts and kernel calls so small that tiny data needs several."""
    if request.param == "in parts":
        monkeypatch.setattr(filtering, "CHUNK_ENTRIES", 1)
        monkeypatch.setattr(edges, "_CALL_WORK", 1)
