"""A policy that is a table: one action for each combination of the variables that it reads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from woulda._base.arrays import Array
from woulda._base.rows import grouped
from woulda.envs.observations import STEP
from woulda.envs.policies import Policy
from woulda.envs.situations import INTENT, Situations
from woulda.errors import WouldaError, listing
from woulda.scm_core.language.labels import positions

if TYPE_CHECKING:
    import polars as pl

_PRINTED_ROWS = 40


class RuleTable(Policy):
    """An action for each row of `cases`. It plays any problem or log that has those variables, by their names.

    A combination that has no row cannot come up in the model that it was made for, and gets the first row's action.

    Args:
        name: What the action is called.
        cases: The value of each variable in each row.
        actions: The value of each row's action.
        values: All the values that each variable can have.
        observed: The variables that are observed, and so are not the step or the intent, whatever their names.

    >>> print(RuleTable("dose", {"ill": np.array([0, 1])}, np.array(["none", "high"]), {"ill": np.arange(2)}, ["ill"]))
    ill  dose
    ---  ----
      0  none
      1  high
    """

    def __init__(
        self, name: str, cases: Mapping[str, Array], actions: Array, values: Mapping[str, Array], observed: list[str]
    ) -> None:
        self.name = name
        self.cases = dict(cases)
        self.actions = actions
        self.values = {each: values[each] for each in cases}
        self.variables = tuple(cases)
        self.reads_intent = INTENT in cases and INTENT not in observed
        self.reads_t = STEP in cases and STEP not in observed

    @property
    def table(self) -> "pl.DataFrame":
        """A column for each variable that it reads, and then the action."""
        import polars as pl

        return pl.DataFrame({**self.cases, self.name: self.actions})

    def probabilities(self, situations: Situations) -> Array:
        rows, _ = situations.shape
        known = len(self.actions)
        codes = [np.zeros(known + rows, np.intp)]
        for name, values in self.values.items():
            asked = np.broadcast_to(situations.variable(name), rows)
            found = positions(values, asked)
            if found.min(initial=0) < 0:
                raise WouldaError(
                    f"The policy has no rule for {name} = {asked[found.argmin()].item()!r}. It knows "
                    f"{listing(values.tolist())}."
                )
            codes.append(np.concatenate([positions(values, self.cases[name]), found]))
        first, case = grouped(codes)
        row = first[case[known:]]
        return situations.by_value([(1.0, self.actions[np.where(row < known, row, 0)])])

    def __repr__(self) -> str:
        from woulda._base.printing import to_terminal

        left_out = len(self.actions) - _PRINTED_ROWS
        more = f"\n... and {left_out:,} more rows, which this rule's `.table` holds" if left_out > 0 else ""
        return to_terminal(self.table.head(_PRINTED_ROWS), repeat=True) + more
