"""Rows of results as Markdown, for the terminal and the docs alike.

A row has a "case", and any other columns. "seconds" maps each contestant to its time: the first
is shown as a time, the others as multiples of it. Rows with enough "steps" enter the summary.
"""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]

RESULTS = Path(__file__).parent / "results"
LARGE = 10_000
FASTEST = "fastest rival"


def ratios(row: Row) -> dict[str, float]:
    """Each rival's time over that of the first contestant."""
    ours, *others = row["seconds"]
    return {name: row["seconds"][name] / row["seconds"][ours] for name in others}


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 3 else 2}f}×"


def _texts(row: Row) -> dict[str, str]:
    texts = {}
    for column, value in row.items():
        if column == "seconds":
            texts[next(iter(value))] = duration(next(iter(value.values())))
            texts |= {f"vs {name}": times(ratio) for name, ratio in ratios(row).items()}
        elif column != "steps":
            style = ".0e" if column == "error" else ".0%" if "share" in column else ".4g"
            texts[column] = format(value, style) if isinstance(value, float) else str(value)
    return texts


def markdown(rows: list[Row]) -> str:
    texts = [_texts(row) for row in rows]
    columns = list(dict.fromkeys(c for text in sorted(texts, key=len, reverse=True) for c in text))
    widths = {c: max(len(c), *(len(text.get(c, "")) for text in texts)) for c in columns}
    lines = [{c: c for c in columns}, {c: "-" * widths[c] for c in columns}, *texts]
    return "\n".join(
        "| " + " | ".join(line.get(c, "").ljust(widths[c]) for c in columns) + " |"
        for line in lines
    )


def summary(rows: list[Row]) -> str:
    """Geometric mean and worst cell against each rival; empty without large cells."""
    against: dict[str, list[tuple[float, str]]] = {}
    for row in rows:
        if row.get("steps", 0) >= LARGE and (found := ratios(row)):
            for name, ratio in {FASTEST: min(found.values()), **found}.items():
                against.setdefault(name, []).append((ratio, row["case"]))
    if len(against) == 2:
        del against[FASTEST]
    lines = [
        {
            "against": name,
            f"cells of {LARGE:,}+ steps": len(cells),
            "geometric mean": times(geometric_mean(ratio for ratio, _ in cells)),
            "worst": times(min(cells)[0]),
            "worst cell": min(cells)[1],
        }
        for name, cells in against.items()
    ]
    return markdown(lines) if lines else ""
