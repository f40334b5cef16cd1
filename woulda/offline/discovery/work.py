"""The progress of one search, and the budget past which it is refused."""

from woulda._base.limits import MAX_OPERATIONS
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError

_PARTS = 1000


class Work:
    """A search cannot know its length before it starts, so it counts its tests as it goes."""

    def __init__(self, title: str = "", shown: bool = False) -> None:
        self._bar = ProgressBar(_PARTS, title, shown)
        self._spent = 0

    def reach(self, share: float) -> None:
        """Show that this share of the search is done."""
        self._bar.advance(max(round(share * _PARTS) - self._bar.done, 0))

    def spend(self, operations: int, what: str = "tests") -> None:
        """Count one more test, score or move."""
        self._spent += operations
        if self._spent > MAX_OPERATIONS:
            remedy = "Lower the depth, or name" if what == "tests" else "Name"
            raise WouldaError(
                f"The search needs over {MAX_OPERATIONS // operations:,} {what}, as so many columns stay linked. "
                f"{remedy} fewer columns."
            )
        self._bar.advance(0)

    def close(self) -> None:
        self._bar.close()
