"""An agent's own episodes, kept until it learns from them."""

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.step import Step

_Key = int | str  # a field of a step by its place, or a variable of the feedback by its name


class Diary:
    """The steps of each row's present episode, and the episodes that have `ended` since it was last read."""

    def __init__(self) -> None:
        self.ended: list[int] = []  # their rows
        self._pages: dict[_Key, Array] = {}  # `[row, t]`
        self._whole: list[dict[_Key, Array]] = []

    def write(self, step: Step) -> None:
        """Add a step for every row."""
        rows, needed = np.arange(len(step.t)), step.t.max() + 1
        fields: dict[_Key, Array] = {at: field for at, field in enumerate(step) if isinstance(field, np.ndarray)}
        fields.update(step.feedback.items())
        for key, values in fields.items():
            page = self._pages.setdefault(key, values[:, None].copy()) if needed == 1 else self._pages[key]
            if page.shape[1] < needed or not np.can_cast(values.dtype, page.dtype):
                page = self._pages[key] = np.concatenate([page, page], axis=1, dtype=np.result_type(page, values))
            page[rows, step.t] = values
        ended = np.flatnonzero(step.terminated | step.truncated)
        if len(ended):
            which, t = np.nonzero(np.arange(needed) <= step.t[ended, None])
            self._whole.append({key: page[ended[which], t] for key, page in self._pages.items()})
            self.ended += ended.tolist()

    def read(self) -> Step:
        """The episodes that have ended, one after another. They are then forgotten."""
        read = {key: np.concatenate([part[key] for part in self._whole]) for key in self._pages}
        self.ended, self._whole = [], []
        fields: list[object] = [read.get(place) for place in range(len(Step._fields))]
        return Step._make(fields)._replace(feedback={key: read[key] for key in read if isinstance(key, str)})
