"""What an editor sees of the package, and what importing it costs."""

import subprocess
import sys
from pathlib import Path

import jedi

import fasthmm
from docs import build_reference as reference

ROOT = Path(__file__).parents[1]


def test_jedi_resolves_every_export(tmp_path, monkeypatch):
    monkeypatch.setattr(jedi.settings, "cache_directory", str(tmp_path))
    names = [*fasthmm.__all__, *fasthmm._MODULES, "GaussianHMM().fit"]
    code = "import fasthmm\n" + "".join(f"fasthmm.{name}\n" for name in names)
    environment = jedi.InterpreterEnvironment()
    script = jedi.Script(code, project=jedi.Project(ROOT), environment=environment)
    for line, name in enumerate(names, 2):
        (found,) = script.goto(line, follow_imports=True)
        assert found.name == name.rpartition(".")[2]
        assert found.docstring(raw=True), name


def test_the_array_functions_need_no_scikit_learn():
    code = "import sys, fasthmm; fasthmm.viterbi, fasthmm.emissions; exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_public_classes_name_public_modules():
    exported = {name: value for name, (value, _) in reference.exports().items()}
    for name, value in (exported | reference.results()).items():
        if isinstance(value, type):
            assert "._" not in value.__module__, f"export {name}, and set its __module__"
            assert getattr(sys.modules[value.__module__], name) is value
