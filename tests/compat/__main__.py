"""Run the tests of the installed hmmlearn, with fasthmm in its place."""

import importlib
import importlib.util
import os
import sys
import zlib
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from tests.compat.exclusions import BY_CHANCE, CERTAIN


def alias():
    """Make `hmmlearn` mean fasthmm, but for its tests, whose directory is returned."""
    home = Path(importlib.util.find_spec("hmmlearn").origin).parent
    package = sys.modules["hmmlearn"] = ModuleType("hmmlearn")
    package.__path__ = [str(home)]
    modules = {n: importlib.import_module(f"fasthmm.{n}") for n in ("base", "hmm", "utils", "vhmm")}
    # Empty, so that no test passes on hmmlearn's own code.
    modules |= {name: ModuleType(name) for name in ("_hmmc", "_kl_divergence")}
    for name, module in modules.items():
        setattr(package, name, module)
        sys.modules[f"hmmlearn.{name}"] = module
    return home / "tests"


def name_of(item):
    """Such as `test_base.py::TestMonitor::test_reset`."""
    return f"{item.path.name}::{item.nodeid.partition('::')[2]}"


class Expectations:
    """Each exclusion must name a test, and one that is certain must fail."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        for pattern, reason in (CERTAIN | BY_CHANCE).items():
            glob = pattern.replace("[", "[[]")
            matches = [item for item in items if fnmatchcase(name_of(item), glob)]
            if not matches:
                raise pytest.UsageError(f"the exclusion {pattern} names no test")
            for item in matches:
                if pattern in CERTAIN:
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
                else:  # Only a comparison may fail: a crash is still an error.
                    item.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        np.random.seed(zlib.crc32(name_of(item).encode()))


if __name__ == "__main__":
    tests = str(alias())
    os.environ["HMMLEARN_SEED"] = "0"
    options = ["-q", "--disable-warnings", "-p", "no:cacheprovider", "-c", os.devnull]
    sys.exit(pytest.main([tests, "--rootdir", tests, *options, *sys.argv[1:]], [Expectations()]))
