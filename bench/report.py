"""Write the saved results into docs/benchmarks.md, and draw the README's chart.

The page places a table with `<!-- results: NAME -->` and `<!-- end -->` on lines of their own,
where NAME.json is in bench/results. A NAME such as bench_core.py stands for that file's tables
that have no place of their own, and "others" for all that are left. "machine" names the machine.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean, mode
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bench.tables import FEW_ROWS, LARGE, RESULTS, Row, markdown, ratios, summary

DOCS = Path(__file__).parents[1] / "docs"
PLACE = re.compile(r"<!-- results: (\S+) -->.*?<!-- end -->", re.DOTALL)
GRID = (2, 4, 16, 64, 256)  # Other state counts have one shape each, which no line should join.
PANELS = {"score": "Score", "viterbi": "Viterbi", "posteriors": "Posteriors", "em": "EM step"}
COLOURS = ("#0072b2", "#e69f00", "#009e73")


def hardware(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, {machine['cores']} cores, {machine['vector_bits']}-bit vectors"


def setting(table: dict[str, Any]) -> tuple[str, ...]:
    versions = table["machine"]["versions"].items()
    return hardware(table["machine"]), *(f"{name} {version}" for name, version in versions)


def section(name: str, table: dict[str, Any], usual: tuple[str, ...]) -> str:
    rows, link = table["rows"], f"../bench/results/{name}.json"
    is_long = len(rows) > FEW_ROWS
    caption = f"**{table['title']}** ([{f'all {len(rows)} rows' if is_long else 'data'}]({link}))"
    if unusual := [item for item in setting(table) if item not in usual]:
        caption += f", with {', '.join(unusual)}"
    return f"{caption}\n\n{summary(rows) if is_long else markdown(rows)}"


def filled(page: str, tables: dict[str, dict[str, Any]]) -> str:
    usual = mode(map(setting, tables.values()))
    places = PLACE.findall(page)
    found: dict[str, list[str]] = {place: [] for place in places}
    for name, table in tables.items():
        place = next(each for each in (name, table.get("file"), "others") if each in places)
        found[place].append(section(name, table, usual))
    found["machine"] = [f"{usual[0]}; {', '.join(usual[1:])}."]
    found["others"].insert(0, "## Other results" if found["others"] else "")

    def fill(match: re.Match[str]) -> str:
        parts = found[match[1]] or [f"No result is saved for `{match[1]}`."]
        return "\n\n".join(filter(None, [f"<!-- results: {match[1]} -->", *parts, "<!-- end -->"]))

    return PLACE.sub(fill, page)


def speed_ups(rows: list[Row], operation: str) -> dict[str, dict[int, float]]:
    """By rival and state count, the geometric mean over the large cells."""
    found: dict[str, dict[int, list[float]]] = {}
    for row in rows:
        if row["case"].startswith(f"{operation} ") and row["steps"] >= LARGE:
            states = int(re.findall(r" K(\d+) ", row["case"])[0])
            for rival, ratio in ratios(row).items() if states in GRID else ():
                found.setdefault(rival, {}).setdefault(states, []).append(ratio)
    return {
        rival: {states: geometric_mean(cells[states]) for states in sorted(cells)}
        for rival, cells in found.items()
    }


def chart(table: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    colours: dict[str, str] = {}
    lines = {}
    for axes, (operation, title) in zip(panels, PANELS.items(), strict=True):
        for rival, points in speed_ups(table["rows"], operation).items():
            colour = colours.setdefault(rival, COLOURS[len(colours) % len(COLOURS)])
            (lines[rival],) = axes.plot(points.keys(), points.values(), "o-", c=colour, ms=4)
        axes.axhline(1, color="0.3", linewidth=1)
        axes.set(title=title, xlabel="states", xscale="log", yscale="log")
        axes.set_xticks(GRID, list(map(str, GRID)))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.minorticks_off()
        axes.grid(axis="y", color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_xlim(1.6, 330)
    panels[0].set_ylabel("fasthmm's speed-up")
    labels = [f"over {rival}" for rival in lines]
    figure.legend(lines.values(), labels, loc="outside upper center", ncols=3, frameon=False)
    note = f"Geometric means on the fixed grid, {LARGE:,}+ steps. {hardware(table['machine'])}."
    figure.supxlabel(note, fontsize=8, color="0.3")
    return figure


def main() -> None:
    tables = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    if not tables:
        sys.exit(f"No results in {RESULTS}: run make bench first")
    path = DOCS / "benchmarks.md"
    path.write_text(filled(path.read_text(encoding="utf-8"), tables), encoding="utf-8")
    if charted := tables.get("peers") or tables.get("core"):
        with matplotlib.rc_context({"svg.hashsalt": "fasthmm"}):  # The same data, the same file.
            chart(charted).savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
