"""Draw the tutorial's figures into docs/figures, by running the tutorial's own code."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib

DOCS = Path(__file__).resolve().parent


def main() -> None:
    matplotlib.use("Agg")
    page = (DOCS / "tutorial.md").read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        exec(code, {})
        os.chdir(DOCS)
        for figure in Path(folder).glob("*.png"):
            shutil.copy(figure, DOCS / "figures")


if __name__ == "__main__":
    main()
