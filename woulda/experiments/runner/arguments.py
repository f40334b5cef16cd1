"""The forms in which Python callers give the parts of an experiment. `woulda.run` describes them."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

if TYPE_CHECKING:
    from woulda.envs.interface import BaseProblem
    from woulda.envs.logs.log import Log, TableLike
    from woulda.envs.step import Step


class DaskCluster(Protocol):
    """Such as a `distributed.LocalCluster`. Dask is an extra, so its own classes cannot be named here."""

    @property
    def scheduler_address(self) -> str: ...


class DaskClient(Protocol):
    """A `distributed.Client`."""

    def nthreads(self) -> Mapping[str, int]: ...


ProblemLike: TypeAlias = "BaseProblem | str | os.PathLike[str] | Mapping[str, object] | Callable[..., object]"
AgentLike: TypeAlias = str | type[object] | Mapping[str, object]
ModelLike: TypeAlias = "ProblemLike | bool"
CurriculumLike: TypeAlias = Sequence[Mapping[str, object]]
LogsLike: TypeAlias = "Mapping[str, object] | Log | TableLike"
ClusterLike: TypeAlias = str | DaskCluster | DaskClient

# Type checkers infer no union for a variable that mixes names, dicts and classes, so these take any item.
ProblemsLike: TypeAlias = "ProblemLike | Sequence[object]"
AgentsLike: TypeAlias = AgentLike | Sequence[object]
MetricsLike: TypeAlias = "Mapping[str, Callable[[Step], object] | str]"
ValueLists: TypeAlias = Mapping[str, object]
