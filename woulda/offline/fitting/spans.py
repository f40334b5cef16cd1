"""The amounts of an action that the rows show in each kind of context, as a condition that a model can keep."""

from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import one_thread, quiet_sklearn
from woulda.offline.fitting.variables import FittedVariable
from woulda.scm_core.fitted import written_sum

_TREE_ROWS = 10_000  # The tree is grown on a sample, and its spans are those of all rows.
_DEPTH = 6
_REGIONS = 24
_FEWEST_ROWS = 50  # of a region
_CHANCE_GAIN = 8  # of a split in noise, in rows' worth of variance
_CUTS = 8
_LABELS = 64  # of one variable, which may each have a span of their own
_EXCEPTIONS = 2  # rows that may lie beyond either end of a span
_MARGIN = 0.1  # of a span, which counts as shown beyond either end


def spans_of(action: FittedVariable, others: Sequence[FittedVariable]) -> str:
    """An expression that is true where the action lies within the span of the rows with like `others`.

    A regression tree finds the regions in which the action's distribution differs. The rows must be in random order.
    """
    from sklearn.tree import DecisionTreeRegressor

    amounts = action.amounts
    columns = _columns(others, amounts)
    if not columns:
        return _span(action.text, amounts)
    texts = list(columns)
    inputs = np.array(list(columns.values())).T
    centres = inputs.mean(axis=0)  # The tree reads single precision.
    grown = amounts[:_TREE_ROWS]
    cuts = np.append(np.quantile(grown, np.arange(1, _CUTS) / _CUTS), np.linspace(grown.min(), grown.max(), _CUTS))
    above = grown[:, None] > np.unique(cuts)
    model = DecisionTreeRegressor(
        max_depth=_DEPTH,
        max_leaf_nodes=_REGIONS,
        min_samples_leaf=_FEWEST_ROWS,
        min_impurity_decrease=_CHANCE_GAIN / len(grown),
        random_state=0,
    )
    with quiet_sklearn(), one_thread():
        tree = model.fit(inputs[:_TREE_ROWS] - centres, above / np.maximum(above.std(axis=0), 0.1)).tree_

    def written(node: int, rows: Array) -> str:
        if tree.children_left[node] < 0:
            return _span(action.text, amounts[rows])
        column = tree.feature[node]
        cut = float(tree.threshold[node] + centres[column])
        is_low = inputs[rows, column] <= cut
        low, high = written(tree.children_left[node], rows[is_low]), written(tree.children_right[node], rows[~is_low])
        return f"({low}) if ({texts[column]}) <= {cut!r} else ({high})"

    return written(0, np.arange(len(amounts)))


def _columns(others: Sequence[FittedVariable], amounts: Array) -> dict[str, Array]:
    """What a tree may split, by its expression: numbers, common labels, and the line that best predicts `amounts`."""
    columns = {other.text: other.amounts for other in others if not other.categorical}
    if len(columns) > 1:
        design = np.column_stack([np.ones(len(amounts)), *columns.values()])
        weights = [float(f"{weight:.6g}") for weight in np.linalg.lstsq(design[:_TREE_ROWS], amounts[:_TREE_ROWS])[0]]
        columns[written_sum(list(columns), weights)] = design @ weights
    for other in others:
        if other.categorical:
            for place in np.argsort(-np.bincount(other.data), kind="stable")[:_LABELS]:
                columns[f"{other.text} == {other.literal(place)}"] = other.data == place
    return columns


def _span(text: str, amounts: Array) -> str:
    skipped = min(_EXCEPTIONS, len(amounts) // _FEWEST_ROWS)
    low, high = np.sort(amounts)[[skipped, -1 - skipped]].tolist()
    margin = _MARGIN * (high - low)
    return f"{low - margin!r} <= {text} <= {high + margin!r}"
