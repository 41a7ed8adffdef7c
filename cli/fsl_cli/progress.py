"""Progress on stderr: a bar on a terminal, and otherwise about ten plain lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fsl_cli.console import stderr
from fsl_cli.signals import stopping_gently

if TYPE_CHECKING:
    from fsl_fast.methods.base import Method
    from fsl_fast.training.loop import Progress as Report

QUIET_SECONDS = 5  # between plain lines about other work, at first


def train_with_progress(*arguments: Any, how_to_go_on: str, **settings: Any) -> tuple["Method", "Report"]:
    """Call `fsl_fast.train` and show its progress. Return the model and the last report.

    A signal stops it with a checkpoint, and then `how_to_go_on` is shown.
    """
    import fsl_fast

    bar = Progress(BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"), console=stderr)
    task = bar.add_task("")
    reports: list[Report] = []

    def show(report: "Report") -> None:
        previous_step = reports[-1].step if reports else 0
        has_passed_a_tenth = 10 * report.step // report.episodes > 10 * previous_step // report.episodes
        reports.append(report)
        left = timedelta(seconds=round(report.seconds * (report.episodes / report.step - 1)))
        status = f"loss {report.loss:.3f}  accuracy {report.accuracy:.1%}  {left} left"
        if stderr.is_interactive:
            bar.update(task, total=report.episodes, completed=report.step, description=status)
            bar.start()  # not before now, so that a run that is refused shows no bar
        elif previous_step == 0 or has_passed_a_tenth:
            stderr.print(f"episode {report.step}/{report.episodes}  {status}")
        if report.val_accuracy is not None:
            shape = f"{report.val_way}-way {report.val_shot}-shot"
            stderr.print(f"episode {report.step}/{report.episodes}  validation {report.val_accuracy:.2%} ({shape})")

    with stopping_gently(how_to_go_on) as stop:
        try:
            model = fsl_fast.train(*arguments, stop=stop, progress=show, **settings)
            return model, reports[-1]
        finally:
            bar.live.stop()


@contextmanager
def work_display() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows the progress of any work, called as `show(what, done, total)`."""
    columns = (TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=stderr, transient=True, refresh_per_second=4)
    task = bar.add_task("")
    started = 0.0
    last_line = 0.0  # when the last plain line was printed

    def show(what: str, done: int, total: int) -> None:
        nonlocal started, last_line
        if not started:  # only now, since loading an encoder takes long too
            started = last_line = time.monotonic()
        if not stderr.is_interactive:
            pause = max(QUIET_SECONDS, (last_line - started) / 4)  # it grows, so that long work prints few lines
            if time.monotonic() - last_line > pause:
                stderr.print(f"{what} {done:,}/{total:,}")
                last_line = time.monotonic()
        elif done == total:
            bar.live.stop()
        else:
            if not bar.live.is_started:
                bar.reset(task)
            bar.update(task, description=what, completed=done, total=total)
            bar.start()

    try:
        yield show
    finally:
        bar.live.stop()
