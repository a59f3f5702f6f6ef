"""The classifier's results as one chart, for light and dark pages alike."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.compare.report import number
from benchmarks.compare.results import WORKLOADS, Results, Section
from benchmarks.compare.rows import MATCHED, PEERS, SERVERS, STOCK

_INK = "#1f2328"
_PEER, _MATCHED, _DEFAULT, _TUNED = "#9aa3ad", "#c9ced4", "#3d8be0", "#0b4fa0"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "ytick.labelcolor": _INK,
    "svg.hashsalt": "surehand",  # The same results give the same file.
}


def draw(results: Results, file: Path) -> None:
    section = results.on_cpu("classifier")
    names = [name for name in WORKLOADS if section.best(SERVERS, name)]
    rows = [row for row in section.rows if row in SERVERS and not section.rows[row].failure]
    if not names:
        file.unlink(missing_ok=True)
        return
    with matplotlib.rc_context(_STYLE):
        # The background is opaque, because no text colour suits both light and dark pages.
        size = (3.5 + 2 * max(3, len(names)), 1.5 + 0.3 * len(rows))
        figure = Figure(size, facecolor="white", layout="constrained")
        figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
        panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
        for panel, name in zip(panels, names):
            _bars(panel, section, rows, name)
        panels[0].set_yticks(range(len(rows)), [section.title(row) for row in rows])
        panels[0].set_ylim(len(rows) - 0.4, -0.6)
        for label, row in zip(panels[0].get_yticklabels(), rows):
            label.set_fontweight("normal" if row in PEERS else "bold")
        figure.suptitle(f"{section.model} on {section.hardware}", fontweight="bold")
        note = "Median and range of the rounds. float32 unless marked."
        if "tuned" in rows and section.rows["tuned"].agreement:
            note += (
                f" Tuned labels equal float32's {section.rows['tuned'].agreement:.1%} of the time."
            )
        figure.supxlabel(note, fontsize=9)
        figure.savefig(file, metadata={"Date": None})


def _bars(panel: Any, section: Section, rows: list[str], name: str) -> None:
    measure = WORKLOADS[name]
    longest = max(value for row in rows for value in section.values(row, name))
    for place, row in enumerate(rows):
        if values := section.values(row, name):
            median = section.median(row, name)
            panel.barh(place, median, height=0.7, color=_colour(row))
            panel.hlines(place, min(values), max(values), color=_INK, linewidth=1)
            panel.text(max(values) + 0.03 * longest, place, number(median), va="center")
    better = "more" if measure.more_is_better else "less"
    panel.set_title(
        f"{measure.title(section.load)}\n{measure.unit}, {better} is better",
        loc="left",
        fontsize=10,
    )
    panel.set(xlim=(0, 1.4 * longest), xticks=[])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.spines["left"].set_color(_PEER)


def _colour(row: str) -> str:
    if row in STOCK:
        return _PEER
    if row in MATCHED:
        return _MATCHED
    return _TUNED if row == "tuned" else _DEFAULT
