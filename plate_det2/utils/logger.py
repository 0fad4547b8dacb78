"""Terminal output for the package's log records and progress bars.

Library code logs with `logging.getLogger(__name__)` and calls `track_progress`. Neither uses Rich
until an entry point calls `setup_logger`. Output goes to stderr, so stdout holds only results.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

_package_logger = logging.getLogger("plate_det2")


class _ConsoleHandler(logging.Handler):
    """Prints records through a Rich console, which keeps them above an active progress bar."""

    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        # Messages contain users' file names and labels, which must not be parsed as markup.
        self.console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(self.format(record))


def _find_console_handler() -> _ConsoleHandler | None:
    handlers = _package_logger.handlers
    return next((handler for handler in handlers if isinstance(handler, _ConsoleHandler)), None)


def setup_logger() -> None:
    """Print records from level INFO, and enable progress bars on a terminal. Idempotent."""
    if _find_console_handler() is None:
        _package_logger.addHandler(_ConsoleHandler())
    _package_logger.setLevel(logging.INFO)


def inherit_logger[T](function: Callable[[], T]) -> Callable[[], T]:
    """Wrap a picklable `function` so that a spawned process logs as the current process does."""
    return partial(_call_with_logger, function) if _find_console_handler() else function


def _call_with_logger[T](function: Callable[[], T]) -> T:
    setup_logger()
    return function()


def has_progress_bars() -> bool:
    """Return whether `setup_logger` was called and stderr is a terminal."""
    handler = _find_console_handler()
    return handler is not None and handler.console.is_terminal


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Iterate over `items`, with a transient progress bar if progress bars are enabled."""
    handler = _find_console_handler()
    if handler is None or not handler.console.is_terminal:
        return items
    from rich.markup import escape
    from rich.progress import track

    return track(items, escape(description), total=total, console=handler.console, transient=True)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Show a persistent progress bar if progress bars are enabled.

    Yields:
        A function that takes the completed fraction, from 0 to 1, and a status text.
    """
    handler = _find_console_handler()
    if handler is None or not handler.console.is_terminal:
        yield lambda fraction, status: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=handler.console, refresh_per_second=2) as bar:
        task_id = bar.add_task("", total=1)
        yield lambda fraction, status: bar.update(task_id, completed=fraction, description=status)
