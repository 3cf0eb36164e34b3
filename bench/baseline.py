"""Name, find and unpack the version of fasthmm that the speed check compares with.

`baseline.json` holds a commit, for people, and the git tree of its `fasthmm/` folder, by which it
is found. A tree's id depends on the files alone, so it outlasts a rewritten history.
"""

import io
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORD = "bench/baseline.json"


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def _ask(*arguments: str) -> str:
    """The answer of git, which is empty if it has none, or if there is no git or no repository."""
    try:
        return _git(*arguments).decode().strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def tree_of(revision: str) -> str:
    if not (tree := _ask("rev-parse", "--verify", f"{revision}:./fasthmm")):
        raise SystemExit(f"{revision} is not a commit with a fasthmm folder in this repository")
    return tree


def record(revision: str) -> None:
    named = {"commit": _ask("rev-parse", f"{revision}^{{commit}}"), "tree": tree_of(revision)}
    (ROOT / RECORD).write_text(json.dumps(named, indent=1) + "\n", encoding="utf-8")


def find() -> tuple[str | None, str]:
    """The baseline's tree, or None, and a message that says what was found."""
    named = json.loads((ROOT / RECORD).read_text(encoding="utf-8"))
    commit = named["commit"][:10]
    if _ask("cat-file", "-t", named["tree"]) == "tree":
        return named["tree"], f"The baseline is fasthmm/ as of commit {commit}."
    advice = (
        "Fetch the whole history (git fetch --unshallow), or name a commit that is here with\n"
        f'make speed-check ARGS="--set-baseline COMMIT" and commit {RECORD}.'
    )
    # Whoever set the baseline accepted that commit's speed. Where the history is cut off or
    # squashed, that commit can be HEAD itself, and a comparison with it would show nothing.
    setter = _ask("log", "-1", "--format=%H", "--", RECORD)
    if setter and setter != _ask("rev-parse", "HEAD"):
        stand_in = f"Commit {setter[:10]}, which last changed {RECORD}, stands in for it."
        return tree_of(setter), f"WARNING: the baseline {commit} is missing.\n{stand_in}\n{advice}"
    return None, f"SPEED WAS NOT CHECKED: the baseline {commit} is not in this copy.\n{advice}"


def unpack(tree: str) -> Path:
    """A folder that holds this version. The last one is kept, with its compiled kernels."""
    folder = ROOT / "build" / "speed-check" / tree
    if not (folder / "whole").exists():
        shutil.rmtree(folder.parent, ignore_errors=True)
        archive = _git("archive", "--format=zip", "--prefix=fasthmm/", tree)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
        (folder / "whole").touch()
    return folder
