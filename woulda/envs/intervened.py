"""A problem's model with the agent in it. The simulator, the optima and replay all read this one system."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.alternatives import read_alternatives
from woulda.envs.arms import Arms
from woulda.envs.masks import Conditions, has_table
from woulda.envs.observations import InformationSets, Observations, rows_by_stage
from woulda.envs.roles import Roles
from woulda.envs.settings import arms_of, example_actions, settings
from woulda.envs.task import Decision, TaskSpec
from woulda.errors import WouldaError, suggest
from woulda.scm_core.base import bind_step, read_constant, tabulate_step
from woulda.scm_core.finite.elimination import refuse_reachable_faults
from woulda.scm_core.finite.network import Network
from woulda.scm_core.language.expression import Expr, current, previous, variable
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM
from woulda.scm_core.system import PROBE_ROWS, System
from woulda.scm_core.walks import reach

ARM = "@arm"
PHASE = "@phase"
HIDDEN = "prev(?)"  # in a state, stands for every hidden variable that lasts


def following(name: str) -> str:
    """The copy of V that becomes `prev(V)`: its positions are in the values of `prev(V)`."""
    return f"{name}@next"


class Stage(NamedTuple):
    """One decision, as a system holds it.

    Attributes:
        arm: The input that is its action, as its own `arms` number it.
        intent: The variable that is its natural action, if it has one.
        arms: Its actions.
        observations: What it sees.
        conditions: Which of its actions are allowed.
    """

    arm: str
    intent: str | None
    arms: Arms
    observations: Observations
    conditions: Conditions


class IntervenedModel(TaskSpec):
    """One step of a model, as a `system` and as a `network` of tables, and likewise its `start`.

    The action is the input `ARM`, which each target's equation reads. With `action`, the target's own equation lives
    on, with its noise, as the variable `intent`. A drifting problem has the input `PHASE`, which moves on every
    `period` episodes. `after` holds what an action can affect; all else is computed before it. `alternatives` has the
    equations that `intervene` lists.

    With several decisions, that one step of the model is a whole episode. Each of the `stages` then has an input and an
    intent of its own, and there is no `ARM` or `intent`.
    """

    def __init__(self, scm: SCM, roles: Roles) -> None:
        self.scm = scm
        self.roles = roles
        self.period, self.phases, schedule = _schedule(scm, roles.drift)
        self.stages = self._intervene(schedule)
        self.after = self.system.descendants(stage.arm for stage in self.stages)
        _require_numbers(scm, roles, self.probe, self.network.values)
        if not scm.sequential:
            refuse_reachable_faults(self.network)

        if roles.decisions:
            self.intent = None
            arms = Arms.in_turn([stage.arms for stage in self.stages])
            observations: Observations = InformationSets.of([stage.observations for stage in self.stages])
        else:
            _, self.intent, arms, observations, _ = self.stages[0]
        if roles.conditions and not len(arms):
            raise WouldaError(
                "`allowed` needs every decision to be finite, with numbered arms. Remove it, or any bounds."
            )
        usual_feedback = scm.observed if roles.intervene else ()
        super().__init__(
            scm.name,
            arms,
            observations,
            decisions=roles.in_turn,
            masked=bool(roles.conditions),
            reward=roles.reward,
            feedback=usual_feedback if roles.feedback is None else roles.feedback,
            finite_values=self.network.values,
            horizon=roles.horizon or (None if roles.time_limit or roles.terminal else len(self.stages)),
            time_limit=roles.time_limit,
            can_end=roles.terminal is not None,
            discount=roles.discount,
        )
        self.has_mask = self.masked or any(len(stage.arms) < len(arms) for stage in self.stages)
        if self.has_mask and has_table(observations, arms):
            self.allowed = self.mask(np.arange(observations.count))
            self.allowed.flags.writeable = False

    @property
    def sequential(self) -> bool:
        return self.horizon != 1 or self.scm.sequential

    @cached_property
    def turn_of(self) -> dict[str, int]:
        """For each variable and action, how many decisions must be made before it has a value."""
        turns = {stage.arm: number + 1 for number, stage in enumerate(self.stages)}
        for name, expr in self.system.equations.items():
            turns[name] = max((turns.get(parent, 0) for parent in expr.names), default=0)
        return turns

    def mask(self, obs: Array) -> Array:
        """Which arms are allowed at each observation, and lie among the present decision's values."""
        observations = self.observations
        if self.allowed is not None:
            return self.allowed.take(obs, axis=0)
        if not isinstance(observations, InformationSets):
            return self.stages[0].conditions.mask(observations, obs)
        allowed = np.zeros((len(obs), len(self.arms)), bool)
        for number, rows in rows_by_stage(observations.stage_of(obs)):
            stage = self.stages[number]
            own = observations.own(number, obs[rows])
            allowed[rows, : len(stage.arms)] = stage.conditions.mask(stage.observations, own)
        return allowed

    def _intervene(self, schedule: Mapping[str, Expr]) -> tuple[Stage, ...]:
        """Build the systems of a step and of the start, with their probes and networks."""
        scm = self.scm
        roles = self.roles
        steps = roles.horizon or roles.time_limit
        natural = scm.system
        probe = dict(scm.probe)
        inputs = {}
        if schedule:
            natural = bind_step(scm, schedule)
            probe = natural.probe({**scm.probe, PHASE: np.zeros(PROBE_ROWS, int)}, lenient=True)
            inputs[PHASE] = np.arange(self.phases)
        values = (tabulate_step(scm, natural, probe, inputs, steps) if steps or schedule else scm.network).values

        self.alternatives = read_alternatives(scm, roles, natural, schedule, probe)
        stages = []
        equations = dict(natural.equations)
        declared = {name: listed for name, listed in natural.declared.items() if name not in roles.targets}
        for decision in roles.in_turn:
            target = decision.variables[0]
            arm = f"{ARM} {target}" if roles.decisions else ARM
            intent = None if roles.intervene else f"{target}@intent"
            arms = arms_of(decision.variables, roles, self.alternatives, values, probe)
            conditions = Conditions.read(scm, roles, decision, arms, values)
            set_to, listed = settings(arms, self.alternatives, natural, variable(arm), probe)
            equations |= conditions.imposed(set_to) | conditions.checks(intent)
            declared |= listed
            if intent:
                equations = {intent: natural.equations[target], **equations}
                if len(arms):
                    declared[intent] = values[target]
            if len(arms):
                inputs[arm] = np.arange(len(arms))
            probe[arm] = example_actions(arms)
            stages.append(Stage(arm, intent, arms, Observations(), conditions))
        copies = {following(name): variable(name) for name in scm.carried}
        lenient = scm.sequential or bool(roles.conditions)
        self.probe = System(equations | copies, declared).probe(probe, lenient=lenient)

        if "t" in values and "t" not in equations:
            inputs["t"] = values["t"]
        if scm.carried and (arms.soft or not len(arms)):  # These can take a variable beyond its natural values.
            values = tabulate_step(scm, System(equations, declared), self.probe, inputs, steps).values
        carried = {name: values[previous(name)] for name in scm.carried if previous(name) in values}
        inputs |= {previous(name): listed for name, listed in carried.items()}
        ranges = {following(name): listed for name, listed in carried.items()}
        self.system = System(equations | copies, declared | ranges)
        self.network = Network(self.system, inputs, self.probe)
        self.start = System(scm.start.equations | copies, {**scm.start.declared, **ranges})
        self.start_probe = self.start.probe({}, lenient=True)
        self.start_network = Network(self.start, {}, self.start_probe)
        return tuple(map(self._with_view, stages, roles.in_turn))

    def _with_view(self, stage: Stage, decision: Decision) -> Stage:
        """The stage with what it sees, and with a fit's readings of that and of its action."""
        values = self.network.values
        arms = stage.arms
        shapes = {name: self.probe[name].shape[1:] for name in decision.sees}
        observations = Observations(shapes, {name: values[name] for name in decision.sees if name in values})
        if fitted := self.scm.fitted:
            observations = replace(observations, dates=fitted.dates, times=fitted.times, missing=fitted.missing)
            if stage.intent and len(arms) and arms.targets[0] in fitted.bins:
                arms = replace(arms, edges=np.array(fitted.bins[arms.targets[0]]))
        return stage._replace(arms=arms, observations=observations)


def _require_numbers(scm: SCM, roles: Roles, probe: Mapping[str, Array], values: Mapping[str, Array]) -> None:
    """Refuse a variable that a fixed row of numbers cannot carry to the next step, or show to an agent."""
    for name in scm.carried:
        first = probe[previous(name)][0]
        later = probe[name][0]
        if first.shape != later.shape or is_text(first) != is_text(later):
            raise WouldaError(
                f"{name} is like {first.tolist()!r:.40} under [initial], but like {later.tolist()!r:.40} later. "
                "Give both one shape and kind."
            )
    for name in (name for decision in roles.in_turn for name in decision.sees):
        if is_text(probe[name]) and name not in values:
            raise WouldaError(f"{name} is observed, but its labels are unknown. List them under [values].")


def _schedule(scm: SCM, drift: Mapping[str, object]) -> tuple[int, int, dict[str, Expr]]:
    """The length and number of a drifting problem's phases, and its constants as look-ups by phase."""
    if not drift:
        return 1, 1, {}
    changing = {name: phases for name, phases in drift.items() if name != "every"}
    lengths = {len(phases) if isinstance(phases, list | tuple) else 0 for phases in changing.values()}
    every = drift.get("every")
    if type(every) is not int or not 0 < every < 2**31 or len(lengths) != 1 or 0 in lengths:
        raise WouldaError(
            "write drift = { every = EPISODES, CONSTANT = [first, second, ...] }, with lists of one length."
        )
    for name in changing:
        if name not in scm.constants:
            raise WouldaError(f"drift names {name!r}, which is not a constant. {suggest(name, scm.constants)}")
    schedule = {
        name: Expr("index", (read_constant(name, phases), variable(PHASE))) for name, phases in changing.items()
    }
    return every, lengths.pop(), schedule


def state_variables(model: IntervenedModel) -> tuple[str, ...]:
    """What an agent would have to observe for its observation to be a Markov state.

    That is `t` and each `prev(V)` that can reach a reward, an ending, an observation or the intent, under the name of
    any observed variable that shows it. An unobserved one that moves by a fixed rule is a clock, and counts as `t`.
    """
    if not model.scm.sequential:
        return ()
    roles = model.roles
    equations = model.system.equations
    parents = {name: expr.names for name, expr in equations.items()}
    parents |= {previous(name): (name,) for name in model.scm.carried}
    outcomes = [name for name in (roles.reward, roles.terminal, model.intent, *roles.observe) if name]
    needed = reach(outcomes, lambda name: parents.get(name, ()))
    children: dict[str, list[str]] = defaultdict(list)
    for name in needed:
        for parent in parents.get(name, ()):
            children[parent].append(name)
    draws = [name for name in needed if name in equations and equations[name].sites]
    uncertain = reach([ARM, PHASE, *draws], children.__getitem__)

    state = set()
    for name in needed - {ARM, PHASE, *equations}:
        shown = _shown_as(model, name, children[name])
        if shown:
            state.add(shown)
        elif name == "t":
            state.add("t")
        else:
            if name not in uncertain and _can_change(model, name):
                state.add("t")
            if name in uncertain or _starts_at_random(model, current(name), parents):
                state.add(name if current(name) in model.scm.observed else HIDDEN)
    return tuple(sorted(state))


def hidden_causes(model: IntervenedModel) -> list[str]:
    """The single values that an agent never sees and cannot affect, with the causes of its intent first."""
    scm = model.scm
    roles = model.roles
    intent = [stage.intent for stage in model.stages if stage.intent]
    told = {*model.observations.shapes, *model.feedback, *roles.targets, *model.after, "t"}
    own = {*scm.system.inputs, *scm.noise, *scm.equations}
    causes = model.system.ancestors([roles.reward, *model.after, *intent])
    names = [name for name in causes if name in own and name not in told and model.probe[name].ndim == 1]
    of_intent = set(model.system.ancestors(intent))
    return sorted(names, key=lambda name: name not in of_intent)


def _shown_as(model: IntervenedModel, name: str, readers: list[str]) -> str | None:
    """The observed variable that is this input, or a copy of it, or its next value where nothing else reads it."""
    observed = model.roles.observe
    equations = model.system.equations
    if name in observed:
        return name
    if readers == [current(name)] and current(name) in observed:
        return current(name)
    return next((each for each in observed if each in readers and equations[each].op == "name"), None)


def _can_change(model: IntervenedModel, name: str) -> bool:
    """Whether `prev(V)` has several values, and V is more than a copy of it."""
    equation = model.system.equations[current(name)]
    values = model.network.values.get(name)
    return not (equation.op == "name" and equation.value == name) and (values is None or len(values) > 1)


def _starts_at_random(model: IntervenedModel, variable: str, parents: dict[str, tuple[str, ...]]) -> bool:
    """Whether a draw under `[initial]` can reach the variable, at any step."""
    start = model.scm.start
    carried = [current(name) for name in reach([variable], lambda name: parents.get(name, ())) if name != current(name)]
    return any(start.equations[name].sites for name in start.ancestors([variable, *carried]))
