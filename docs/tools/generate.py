"""The MkDocs hook that writes the catalogues and the API page from the code.

A line `<!-- generated: NAME -->` in a page is replaced by what the function `NAME` of this file returns.
"""

import inspect
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import woulda
from woulda.agents.registry import AgentSpec, built_in
from woulda.envs import catalogue_index
from woulda.scm_core import textbook

FAMILIES = {  # by the module or folder of `woulda.agents` that holds them
    "auto": "For any finite bandit",
    "bandits": "Bandits",
    "structural": "Bandits that use structure or logs",
    "invariant": "Bandits that use structure or logs",
    "transfer": "Bandits that use structure or logs",
    "continuous": "Continuous bandits",
    "tabular": "Tabular learners",
    "counterfactual": "Learning from counterfactuals",
    "deep": "Deep learners",
    "yardsticks": "Yardsticks",
}
GIVEN = {
    "observe": "the observation",
    "intent": "its intent",
    "feedback": "feedback",
    "logs": "logs",
    "model": "a model",
    "parents": "the law of the reward's parents",
}
PARTS = {  # by the longest start of a name's module
    "woulda.scm_core": "Models and graphs",
    "woulda.envs": "Problems",
    "woulda.agents": "Agents",
    "woulda.experiments": "Experiments",
    "woulda.envs.logs": "Logged data",
    "woulda._base.tables": "Logged data",
    "woulda.offline": "Logged data",
    "woulda.teaching": "Teaching and pictures",
    "woulda.errors": "Errors",
    "woulda.envs.briefing": "Agents",
    "woulda.envs.step": "Agents",
}
_SMALL_GRAPH = 12  # variables; a larger graph is folded away
_LONGEST_VALUE = 80  # characters


def on_page_markdown(markdown: str, **_: Any) -> str:
    """MkDocs calls this with each page's source."""
    markdown = re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), markdown)  # only GitHub needs the escape
    return re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda found: "\n\n".join(globals()[found[1]]()), markdown)


def problems() -> Iterator[str]:
    """For bandits and then for sequential problems, a table and an entry for each."""
    loaded = {name: woulda.Problem.load(name) for name in sorted(catalogue_index.names())}
    for title, sequential in (("Bandits", False), ("Sequential problems", True)):
        chosen = {name: problem for name, problem in loaded.items() if problem.sequential == sequential}
        yield f"## {title}"
        rows = [f"| {_link(name)} | {len(p.arms) or 'continuous'} | {_optima(p)} |" for name, p in chosen.items()]
        yield "\n".join(["| Problem | Arms | On intent | Blind | With intent |", "|---|--:|--:|--:|--:|", *rows])
        for name, problem in chosen.items():
            yield from _problem(name, problem)


def _optima(problem: woulda.Problem) -> str:
    """Three cells. They are empty where the optima would have to be estimated, which is slow."""
    if not (len(problem.arms) and problem.observations.count):
        return "| |"
    best = problem.optimum
    bound = "≤ " if best.kind == "upper bound" else ""
    values = [("", best.observational), (bound, best.interventional), (bound, best.counterfactual)]
    return " | ".join(f"{sign}{value:.3f}" if math.isfinite(value) else "" for sign, value in values)


def _problem(name: str, problem: woulda.Problem) -> Iterator[str]:
    path, roles = catalogue_index.files()[name], problem.roles
    yield from (f"### {name}", _text(catalogue_index.description(name)), _picture(problem.scm.graph, roles.reward))
    facts = {"Gymnasium id": f"`woulda:{catalogue_index.gymnasium_id(name)}`"}
    facts["Roles"] = _settings(roles.model_dump(exclude_defaults=True))
    if path.suffix == ".py":
        build = catalogue_index.builder(path)
        numbers = {key: value for key, value in problem.scm.constants.items() if isinstance(value, int | float)}
        facts["Parameters"] = _settings(_defaults(build) | numbers)
        yield from (_facts(facts), _text(inspect.getdoc(build) or ""))
    else:
        facts["Parameters"] = _settings(tomllib.loads(path.read_text(encoding="utf-8")).get("constants", {}))
        yield from (_facts(facts), _model_file(path))


def textbook_models() -> Iterator[str]:
    """An entry for each textbook model."""
    for name, description in textbook.names().items():
        yield from (f"### {name}", _text(description), _picture(woulda.SCM.load(name).graph))
        yield _model_file(textbook.files()[name])


def agents() -> Iterator[str]:
    """A table of the families, and an entry for each built-in agent."""
    families: dict[str, list[str]] = {title: [] for title in FAMILIES.values()}
    for name, entry in built_in().items():
        home = entry.factory.__module__.split(".")[2]
        families.setdefault(FAMILIES.get(home, "Others"), []).append(name)
    rows = [f"| {title} | {', '.join(map(_link, names))} |" for title, names in families.items()]
    yield "\n".join(["| Family | Agents |", "|---|---|", *rows])
    for title, names in families.items():
        yield f"## {title}"
        for name in names:
            yield from _agent(name)


def _agent(name: str) -> Iterator[str]:
    spec = AgentSpec.parse(name)
    access = spec.access.model_dump()
    given = [
        words + ", where there is one" * (access[key] is None)
        for key, words in GIVEN.items()
        if access[key] is not False
    ]
    if access["model"] is True or access["parents"]:
        given[-1] += ", so it is told the truth" + " unless another model is granted" * (access["model"] is True)
    facts = {"Given": "; ".join(given) or "only rewards", "Options": _settings(_defaults(spec.entry.factory, skip=2))}
    if access["arms"] != "all":
        facts["Arms"] = f"`{access['arms']}`"
    yield from (f"### {name}", _text(inspect.getdoc(spec.entry.factory) or ""), _facts(facts))


def api() -> Iterator[str]:
    """Every public name, by part."""
    parts: dict[str, list[str]] = {title: [] for title in PARTS.values()}
    for name in sorted(woulda.__all__):
        module = getattr(woulda, name).__module__
        parts[PARTS[max((start for start in PARTS if module.startswith(start)), key=len)]].append(name)
    rows = [f"| {title} | {', '.join(f'[`{n}`][woulda.{n}]' for n in names)} |" for title, names in parts.items()]
    yield "\n".join(["| Part | Names |", "|---|---|", *rows])
    for title, names in parts.items():
        yield f"## {title}"
        yield from (f"::: woulda.{name}" for name in names)


def _defaults(function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}


def _settings(values: Mapping[str, Any]) -> str:
    """Each name with its value, unless that is long."""

    def setting(name: str, value: Any) -> str:
        shown = repr(list(value) if isinstance(value, tuple) else value)
        if value is inspect.Parameter.empty:
            return f"`{name}` (required)"
        return f"`{name}={shown if len(shown) <= _LONGEST_VALUE else '...'}`"

    return ", ".join(setting(name, value) for name, value in values.items())


def _facts(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- **{title}:** {fact}" for title, fact in facts.items() if fact)


def _text(docstring: str) -> str:
    """A description without its doctests, and with what Markdown would misread outside backticks made plain."""
    pieces = docstring.split(">>>")[0].split("`")
    return "`".join(piece if odd % 2 else re.sub(r"[*\[]", r"\\\g<0>", piece) for odd, piece in enumerate(pieces))


def _link(name: str) -> str:
    return f"[`{name}`](#{name})"


def _picture(graph: woulda.Graph, reward: str = "") -> str:
    svg = graph.draw(highlight={reward} & {*graph.nodes}).svg()
    if len(graph.nodes) <= _SMALL_GRAPH:
        return f"<p>{svg}</p>"
    return f"<details><summary>The graph, of {len(graph.nodes)} variables</summary>{svg}</details>"


def _model_file(path: Path) -> str:
    source = re.sub(r'(?ms)^description = """.*?"""\n', "", path.read_text(encoding="utf-8"))
    return f'<details markdown="1"><summary>The model file</summary>\n\n```toml\n{source}```\n\n</details>'
