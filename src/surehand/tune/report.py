"""What `tune` shows while it works and when it is done."""

from __future__ import annotations

import time
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from surehand.core.errors import shorten
from surehand.evaluation.agreement import items_to_show
from surehand.tune.search import LATENCY_QUANTILE
from surehand.tune.trials import Candidate

_SHORT_NAMES = {"max_batch_size": "size", "max_batch_cost": "cost"}


def name_of(candidate: Candidate) -> str:
    settings = dict(candidate.settings)
    words = [settings.pop("runtime"), settings.pop("precision")]
    words += [f"{_SHORT_NAMES.get(k, k)}={value}" for k, value in settings.items() if value]
    return " ".join(words)


class ProgressBar:
    """Shows the time used. Where there is no terminal, it prints a line for each step."""

    def __init__(self, console: Console, seconds: float) -> None:
        self._console, self._started = console, time.monotonic()
        self.progress = Progress(
            BarColumn(),
            TextColumn("{task.completed:.0f} of at most {task.total:.0f} s  {task.description}"),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self.progress.add_task("", total=seconds)

    def tick(self) -> None:
        self.progress.update(self._task, completed=time.monotonic() - self._started, refresh=True)

    def show(self, candidate: Candidate, doing: str) -> None:
        text = f"{doing}: {name_of(candidate)}"
        if text != self.progress.tasks[0].description and not self._console.is_terminal:
            self._console.print(f"{time.monotonic() - self._started:4.0f} s  {text}")
        self.progress.update(self._task, description=text)
        self.tick()


def table(candidates: list[Candidate], kept: Candidate) -> Table:
    result = Table("", "Candidate", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in (
        "Items/s",
        "Alone, ms\nmedian/p95",
        "Agreement\nin search",
        "Agreement\nheld out",
    ):
        result.add_column(title, justify="right", no_wrap=True)
    for each in candidates:
        cells = ["failed"]
        if each.latencies:
            alone = "/".join(f"{each.latency(at) * 1000:.1f}" for at in (0.5, LATENCY_QUANTILE))
            in_search = str(each.in_search or ("failed" if each.problem else "reference"))
            cells = [f"{each.speed:,.1f}", alone, in_search, str(each.held_out or "")]
        result.add_row("*" if each is kept else "", *map(Text, (name_of(each), *cells)))
    return result


def notes(candidates: list[Candidate], skipped: dict[str, str]) -> Iterator[str]:
    for each in candidates:
        if each.problem:
            yield f"Failed: {name_of(each)}: {shorten(each.problem, 300).rstrip('.')}."
    for reason in dict.fromkeys(skipped.values()):
        names = ", ".join(name for name in skipped if skipped[name] == reason)
        yield f"Not tried: {names}: {reason}."


def audit_note(percent: float, problem: str | None) -> str:
    if problem:
        cause = shorten(problem, 300).partition(". ")[0].rstrip(".")
        return f"Live answers will not be checked against float32's: {cause}."
    return (
        "Each worker will check a sample of its answers against float32's, "
        f"and fall back to that if under {percent:g}% agree. The sampled items go through the "
        "handler's hooks twice, so set agreement to none if a hook has a side effect."
    )


def conclusion(
    kept: Candidate, tried: list[Candidate], wanted: float, unread: int
) -> Iterator[str]:
    found, reference = kept.held_out, tried[0]
    if not found:
        yield f"Kept {name_of(kept)}: no faster candidate was shown to agree."
        return
    least = found.least_among(sum(each.held_out is not None for each in tried))
    yield (
        f"Kept {name_of(kept)}: {kept.speed / reference.speed:.2f} times the reference's speed. "
        f"It agrees on {found} held-out {found.unit}: at least {least:.2%}, with 95% confidence."
    )
    if kept.speed < reference.speed:
        yield "That is slower than float32. Unless you need its latency, leave out --set."
    if least < wanted:
        fewest = items_to_show(wanted)
        need = (
            f"That takes {fewest:,} held-out {found.unit} with no miss, and more with any."
            if fewest
            else ""
        )
        advice = "Raise --time, which left samples unread." if unread else "Give more samples."
        yield f"The sample is too small to tell whether it reaches {wanted:.2%}. {need} {advice}"
