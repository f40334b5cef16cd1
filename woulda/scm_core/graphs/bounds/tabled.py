"""Writing tables over hidden causes and parents as the fields of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.graphs.admg import ADMG
from woulda.scm_core.language.labels import index_of
from woulda.scm_core.language.parser import quoted


class TabledModel:
    """Gathers the `noise`, `equations` and `constants` of a model with this graph and these values."""

    def __init__(self, graph: ADMG, domains: Mapping[str, Array]) -> None:
        self._graph = graph
        self._domains = domains
        self._taken = set(graph.nodes)
        self.noise: dict[str, str] = {}
        self.equations = dict.fromkeys(graph.nodes, "")
        self.constants: dict[str, object] = {}

    @property
    def fields(self) -> dict[str, Any]:
        """The arguments of `SCM`."""
        values = {name: domain.tolist() for name, domain in self._domains.items()}
        return {"equations": self.equations, "noise": self.noise, "constants": self.constants, "values": values}

    def add_cause(self, effects: Sequence[str], chances: Array) -> tuple[str, str]:
        """Add a hidden cause. It gives its name, and that of its table."""
        name = self._fresh("_".join(["U", *effects]))
        table = self._fresh(f"{name}_chances")
        self.constants[table] = chances
        self.noise[name] = f"categorical({quoted(table)})"
        return name, table

    def add_equation(self, name: str, causes: Sequence[str], table: Array, draw: str = "") -> str:
        """Add a table with an axis for each hidden cause and each parent: of values, or of chances to `draw` by."""
        constant = self._fresh(f"{name}_table")
        self.constants[constant] = np.asarray(table)
        parents = (index_of(quoted(parent), self._domains[parent]) for parent in self._graph.parents(name))
        entry = quoted(constant) + "".join(f"[{index}]" for index in (*map(quoted, causes), *parents))
        self.equations[name] = f"{draw}({entry})" if draw else entry
        return constant

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name
