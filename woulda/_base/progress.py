"""The progress bar of a long job."""

import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

_SECONDS_BEFORE_A_BAR = 0.5


class ProgressBar:
    """Counts the steps of a job. It appears on stderr once the job has proved slow, so a small one pays nothing."""

    def __init__(self, total: int, title: str, shown: bool) -> None:
        self.total = total
        self.done = 0
        self._title = title
        self._due = time.monotonic() + _SECONDS_BEFORE_A_BAR if shown else math.inf
        self._display: rich.progress.Progress | None = None

    def advance(self, steps: int) -> None:
        self.done += steps
        if time.monotonic() >= self._due:
            self._display = self._display or self._open()
            self._display.update(self._display.task_ids[0], completed=self.done)
            self._due = time.monotonic() + 0.1

    def close(self) -> None:
        if self._display:
            self._display.stop()

    def _open(self) -> "rich.progress.Progress":
        import rich.console
        import rich.progress

        console = rich.console.Console(stderr=True)
        hidden = not (console.is_terminal or console.is_jupyter)
        display = rich.progress.Progress(
            console=console, transient=True, refresh_per_second=4, redirect_stdout=False, disable=hidden
        )
        display.add_task(self._title, total=self.total)
        display.start()
        return display
