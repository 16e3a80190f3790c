"""Notes, progress, errors and exit status, as a terminal or a batch job's log shows them."""

import errno
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from slidesurv import execution
from slidesurv.errors import Exclusion, InputError

#: Users' text is printed as it is: no markup, and no line broken inside a path.
_errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

_LOG_SECONDS = 15
_MOST_LISTED = 30


def say(*lines: object) -> None:
    for line in lines:
        _output.print(str(line))


def exit_if_failed(failed: Sequence[Exclusion]) -> None:
    if not failed:
        return
    _errors.print(f"{len(failed):,} failed; the rest is done.", style="red")
    for failure in failed[:_MOST_LISTED]:
        _errors.print(f"  {failure.item}: {failure.reason}")
    if len(failed) > _MOST_LISTED:
        _errors.print(f"  Also: {', '.join(failure.item for failure in failed[_MOST_LISTED:])}")
    raise typer.Exit(1)


@contextmanager
def terminal() -> Iterator[None]:
    """Show what the work inside says, and end with a message where it cannot go on."""
    logger, handler = logging.getLogger("slidesurv"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with execution.showing_progress(_Bars() if _errors.is_terminal else _progress_lines):
            yield
    except InputError as error:
        _stop(str(error), 2)
    except execution.WorkerCrashError as error:
        _stop(f"{error}\nRun the command again to resume, with fewer --workers if need be.", 1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _stop("The disk is full. Finished work is kept: make room and run this again.", 1)
        _stop(f"{error.filename}: {error.strerror}." if error.filename else str(error), 2)
    except KeyboardInterrupt:
        _stop("Stopped. Finished work is kept: run the same command to resume.", 130)
    finally:
        logger.removeHandler(handler)


def _stop(message: str, status: int) -> None:
    _errors.print(message, style="red")
    raise typer.Exit(status)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _errors.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            # Under a live bar, text has to go through the bar's console to stay above it.
            both = _errors.is_terminal and _output.is_terminal
            (_errors if both else _output).print(record.getMessage())


class _Bars:
    """One live display for all the work that is under way at once."""

    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=_errors,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
        )

    @contextmanager
    def __call__(self, label: str, total: float) -> Iterator[execution.Advance]:
        task = self._progress.add_task(label, total=total)
        self._progress.start()
        try:
            yield lambda amount: self._progress.advance(task, amount)
        finally:
            self._progress.remove_task(task)
            if not self._progress.tasks:
                self._progress.stop()


@contextmanager
def _progress_lines(label: str, total: float) -> Iterator[execution.Advance]:
    """For a log file: a line now and then, less often as the work goes on."""
    start = shown = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, start, shown
        now = time.monotonic()
        if not done:  # Starting workers says nothing of the pace.
            start = shown = now
        done += amount
        if 0 < done < total and now - shown > max(_LOG_SECONDS, (now - start) / 20):
            shown, left = now, timedelta(seconds=round((now - start) * (total / done - 1)))
            _errors.print(f"{label}: {done / total:.0%}, {left} left")

    yield advance
