"""The parts of a setting that are not woulda's: users' code and objects, and Gymnasium environments."""

from woulda.agents.registry import AgentSpec
from woulda.envs.interface import foreign_among
from woulda.experiments.play import Setting


def of_setting(setting: Setting) -> list[object]:
    """Those of its agent, its problem, its granted model, the domains of its logs and its curriculum."""
    return [*of_agent(setting.agent), *of_problems(setting)]


def of_agent(agent: AgentSpec) -> list[object]:
    """A user's class, and the options that are more than plain data."""
    return list(foreign_among([agent.entry.factory, agent.options]))


def of_problems(setting: Setting) -> list[object]:
    """Python equations, hooks and metrics, or what builds a problem. Each call gives the very same objects."""
    problems = [setting.problem, setting.model, *(domain.problem for domain in setting.logs.sources)]
    problems += [task.problem for task in setting.curriculum]
    functions = [*setting.metrics.values()]
    if setting.instances:
        functions += [setting.instances.function, *setting.instances.parameters.values()]
    return [*(part for problem in problems if problem for part in problem.foreign_parts), *foreign_among(functions)]
