"""A progress bar on stderr that appears only once a job has proved slow, so that a small one pays nothing for it."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE = 0.5  # seconds


class Bar:
    """Counts steps of all runs towards a total."""

    def __init__(self, total: int, title: str, shown: bool) -> None:
        self.total, self.title, self.done = total, title, 0
        self._due = time.monotonic() + _PATIENCE if shown else float("inf")
        self._display: Progress | None = None

    def advance(self, steps: int) -> None:
        """Count some more steps."""
        self.done += steps
        if time.monotonic() >= self._due:
            self._display = self._display or self._open()
            self._display.update(self._display.task_ids[0], completed=self.done)
            self._due = time.monotonic() + 0.1

    def close(self) -> None:
        """Take the bar off the screen."""
        if self._display:
            self._display.stop()

    def _open(self) -> "Progress":
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        hidden = not (console.is_terminal or console.is_jupyter)
        display = Progress(console=console, transient=True, refresh_per_second=4, redirect_stdout=False, disable=hidden)
        display.add_task(self.title, total=self.total)
        display.start()
        return display
