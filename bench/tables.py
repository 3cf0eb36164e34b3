"""Rows of results as Markdown, for the terminal and the docs alike.

A row has a "case", and any other columns. "seconds" maps each contestant to its time: the first
is shown as a time, the others as multiples of it. A long table is summarised.
"""

from pathlib import Path
from statistics import geometric_mean, median_low
from typing import Any

Row = dict[str, Any]

RESULTS = Path(__file__).parent / "results"
LARGE = 10_000
FEW_ROWS = 9
FASTEST = "fastest rival"


def ratios(row: Row) -> dict[str, float]:
    """Each rival's time over that of the first contestant."""
    ours, *others = row.get("seconds", [None])
    return {name: row["seconds"][name] / row["seconds"][ours] for name in others}


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 3 else 2}f}×"


def _text(column: str, value: Any) -> str:
    style = ".0e" if column == "error" else ".0%" if "share" in column else ".4g"
    return format(value, style) if isinstance(value, float) else str(value)


def _texts(row: Row) -> dict[str, str]:
    texts = {}
    for column, value in row.items():
        if column == "seconds":
            texts[next(iter(value))] = duration(next(iter(value.values())))
            texts |= {f"vs {name}": times(ratio) for name, ratio in ratios(row).items()}
        elif column != "steps":
            texts[column] = _text(column, value)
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


def _against_rivals(rows: list[Row]) -> list[Row]:
    """Large cells are kept apart from small ones, whose time is mostly a call's fixed cost."""
    sizes: dict[str, list[Row]] = {f"of {LARGE:,}+ steps": [], "smaller": []}
    for row in rows:
        sizes[f"of {LARGE:,}+ steps" if row.get("steps", 0) >= LARGE else "smaller"].append(row)
    lines = []
    for size, group in sizes.items():
        against: dict[str, list[tuple[float, str]]] = {}
        for row in group:
            if found := ratios(row):
                for name, ratio in {FASTEST: min(found.values()), **found}.items():
                    against.setdefault(name, []).append((ratio, row["case"]))
        if len(against) == 2 or any(name.startswith("fasthmm") for name in against):
            del against[FASTEST]
        lines += [
            {
                "against": name,
                "cells": f"{len(cells)} {size}" if all(sizes.values()) else len(cells),
                "geometric mean": times(geometric_mean(ratio for ratio, _ in cells)),
                "worst": times(min(cells)[0]),
                "worst cell": min(cells)[1],
            }
            for name, cells in against.items()
        ]
    return lines


def _other_columns(rows: list[Row]) -> list[str]:
    """A list item for each column that is not a time."""
    columns: dict[str, list[tuple[Any, str]]] = {}
    for row in rows:
        for column, value in row.items():
            if column not in ("case", "steps", "seconds"):
                columns.setdefault(column, []).append((value, row["case"]))
    items = []
    for column, cells in columns.items():
        low, high = (_text(column, end(cells)[0]) for end in (min, max))
        if not isinstance(cells[0][0], int | float):
            values = "; ".join(sorted({str(value) for value, _ in cells}))
            found = f"{values}, in {len(cells)} of the cells"
        elif low == high:
            found = low
        elif column == "error":
            found = f"at most {high}"
        else:
            middle = _text(column, median_low(value for value, _ in cells))
            found = f"median {middle}, from {low} ({min(cells)[1]}) to {high} ({max(cells)[1]})"
        items.append(f"- {column}: {found}")
    return items


def summary(rows: list[Row]) -> str:
    """What stands for a long table. For trials, that is the total and the groups with a miss."""
    if "matches" in rows[0]:
        return markdown([r for r in rows[::-1] if r["case"] == "all" or r["matches"] < r["runs"]])
    rows = [row for row in rows if row["case"] != "geometric mean"]
    lines = _against_rivals(rows)
    parts = [markdown(lines) if lines else "", "\n".join(_other_columns(rows))]
    return "\n\n".join(filter(None, parts))
