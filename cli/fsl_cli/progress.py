"""Progress on stderr: a bar on a terminal, and otherwise about ten plain lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fsl_cli.console import stderr

if TYPE_CHECKING:
    from fsl_fast.training.loop import Progress as Report

QUIET_SECONDS = 5  # between plain lines about other work, at first


class TrainingDisplay:
    """Call it with each report. It keeps them in `reports`."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.bar = Progress(BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), console=stderr)
        self._task = self.bar.add_task("")

    def __call__(self, report: "Report") -> None:
        previous = self.reports[-1].step if self.reports else 0
        self.reports.append(report)
        left = timedelta(seconds=round(report.seconds * (report.episodes / report.step - 1)))
        status = f"loss {report.loss:.3f}  accuracy {report.accuracy:.1%}  {left} left"
        if stderr.is_interactive:
            self.bar.update(self._task, total=report.episodes, completed=report.step, description=status)
            self.bar.start()  # not before now, so that a run that is refused shows no bar
        elif previous == 0 or 10 * report.step // report.episodes > 10 * previous // report.episodes:
            stderr.print(f"episode {report.step}/{report.episodes}  {status}")
        if report.val_accuracy is not None:
            shape = f"{report.val_way}-way {report.val_shot}-shot"
            stderr.print(f"episode {report.step}/{report.episodes}  validation {report.val_accuracy:.2%} ({shape})")


@contextmanager
def training_display() -> Iterator[TrainingDisplay]:
    display = TrainingDisplay()
    try:
        yield display
    finally:
        if display.bar.live.is_started:
            display.bar.stop()


@contextmanager
def work_display() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of what is being done, how much, and of how much."""
    columns = (TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=stderr, transient=True, refresh_per_second=4)
    task, started = bar.add_task(""), time.monotonic()
    last_line = started

    def show(what: str, done: int, total: int) -> None:
        nonlocal last_line
        if not stderr.is_interactive:
            if time.monotonic() - last_line > max(QUIET_SECONDS, (last_line - started) / 4):
                stderr.print(f"{what} {done:,}/{total:,}")
                last_line = time.monotonic()
        elif done == total:
            stop()
        else:
            if not bar.live.is_started:
                bar.reset(task)
            bar.update(task, description=what, completed=done, total=total)
            bar.start()

    def stop() -> None:
        if bar.live.is_started:
            bar.stop()

    try:
        yield show
    finally:
        stop()
