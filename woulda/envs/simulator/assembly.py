"""A problem as a program, with its outputs where the kernels that run its episodes look for them."""

import itertools
import math

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, PHASE, IntervenedModel, Stage, following
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.episodes import FIRST_CARRIED, Layout
from woulda.envs.simulator.turns import UNSEEN, Turns
from woulda.scm_core.kernels import (
    FIRST_FREE_SLOT,
    CompiledSystem,
    CopyOf,
    Derived,
    Index,
    IsTrue,
    Routine,
    Vector,
    compile_system,
)
from woulda.scm_core.language.expression import previous

BEFORE, AFTER, START = range(3)
WHEN = ("now", "last")  # what an agent is shown: before its next action, and after its last in the same episode
_UNREAD = "@unread"  # the slot of a continuous decision's action, which is in a register


def assemble(model: IntervenedModel, options: Options) -> "Assembly":
    """A problem's program, made once."""
    return _assembled(model, Options(feedback=options.feedback, record=options.record, situation=options.situation))


@cached_in_owner
def _assembled(model: IntervenedModel, options: Options) -> "Assembly":
    return StepAssembly(model, options) if len(model.stages) == 1 else DecisionsAssembly(model, options)


def kept(name: str) -> str:
    """The output that holds a variable of the feedback or the record, as it was in the step just played."""
    return f"@kept {name}"


def obs_vector(when: str) -> str:
    """The output that holds an observation which is no index."""
    return f"@obs vector {when}"


def intent_vector(when: str) -> str:
    """The output that holds a continuous natural action."""
    return f"@intent vector {when}"


class Assembly:
    """The `compiled` routines, the `feedback` that they compute, and the slots that hold the finite part of that."""

    compiled: CompiledSystem
    feedback_slots: slice

    def __init__(self, model: IntervenedModel, options: Options) -> None:
        self._model = model
        self._options = options
        self.feedback = model.feedback if options.feedback else ()
        self._kept = {kept(name): CopyOf(name) for name in (*self.feedback, *options.record)}

    def _registers_of(self, names: list[str]) -> int:
        places = [self.compiled.places[name] for name in names]
        return sum(math.prod(place.shape) for place in places if place.values is None)


class StepAssembly(Assembly):
    """Three routines, for the kernels of `episodes`: before the action, after it, and `[initial]`.

    After the slots that those name come `prev(V)`, any vectors that are shown, and the feedback and the record.
    """

    def __init__(self, model: IntervenedModel, options: Options) -> None:
        super().__init__(model, options)
        self._carried = {previous(name): CopyOf(following(name)) for name in model.scm.carried}
        vectors = [name for when in WHEN for name in self._vectors(when)]
        pinned = [*self._episode_slots(), *self._carried, *vectors, *self._kept, ARM]
        self.compiled = compile_system(self._before(), self._after(), self._start(), pinned=pinned)

        finite = model.network.values
        self._carried_slots = sum(name in finite for name in self._carried)
        first = FIRST_CARRIED + self._carried_slots
        self.feedback_slots = slice(first, first + sum(name in finite for name in self.feedback))

    def layout(self, options: Options, execute: int) -> Layout:
        """The sizes that the kernels need, and the address of `execute`."""
        model = self._model
        return Layout(
            execute=execute,
            after=self.compiled.routines[AFTER].start,
            start=self.compiled.routines[START].start,
            carried=self._carried_slots,
            carried_registers=self._registers_of(list(self._carried)),
            seen_registers=self._registers_of(list(self._vectors("now"))),
            arms=max(len(model.arms), 1),
            horizon=model.horizon or 0,
            time_limit=min((limit for limit in (model.time_limit, options.time_limit) if limit), default=0),
            clock_limit=model.horizon or model.time_limit or 0,
            period=model.period,
            phases=model.phases,
        )

    def _episode_slots(self) -> list[str]:
        """What the slots from `FRESH` to `DRIFT` hold. A finite action, intent or clock is the model's own variable."""
        model = self._model
        action = ARM if len(model.arms) else "@action"
        intent = model.intent if model.intent and len(model.arms) else "@intent"
        clock = "t" if "t" in model.network.values and "t" not in model.system.equations else "@clock"
        shown = ["@obs last", "@intent last", "@obs now", intent]
        return ["@fresh", "@allowed", action, "@ended", *shown, "@situation", clock, PHASE]

    def _before(self) -> Routine:
        """All that the action cannot affect."""
        model, options = self._model, self._options
        roles = model.roles
        handed_on = [following(name) for name in model.scm.carried]
        wanted = [roles.reward, roles.terminal, model.intent, *self.feedback, *options.record, *handed_on]
        needed = model.system.ancestors(name for name in wanted if name)
        late = model.after.union(handed_on)
        derived = self._shown("now")
        if any(options.situation):
            derived["@situation"] = Index(*options.situation)
        return Routine(
            model.network,
            model.system,
            model.probe,
            variables=[name for name in needed if name not in late],
            derived=derived,
            counters={} if "t" in model.network.values else {"t": "@clock"},
        )

    def _after(self) -> Routine:
        """The rest of the step. What is shown is worked out once `prev(V)` has moved on."""
        model = self._model
        derived: dict[str, Derived] = {"@ended": IsTrue(model.roles.terminal, otherwise=0)}
        derived |= self._kept
        derived |= self._carried
        derived |= self._shown("last")
        if model.intent and model.intent in model.network.values:
            derived["@intent last"] = Index([model.intent])
        return Routine(model.network, model.system, model.probe, paid=model.roles.reward, derived=derived)

    def _start(self) -> Routine:
        model = self._model
        required = "require" if "require" in model.start.equations else None
        derived: dict[str, Derived] = {"@allowed": IsTrue(required, otherwise=1), **self._carried}
        return Routine(model.start_network, model.start, model.start_probe, derived=derived)

    def _shown(self, when: str) -> dict[str, Derived]:
        observed = self._model.roles.observe
        shown = self._vectors(when)
        if observed and self._model.observations.count:
            shown[f"@obs {when}"] = Index(observed)
        return shown

    def _vectors(self, when: str) -> dict[str, Derived]:
        model = self._model
        vectors: dict[str, Derived] = {}
        if not model.observations.count:
            vectors[obs_vector(when)] = Vector(model.roles.observe)
        if model.intent and not len(model.arms):
            vectors[intent_vector(when)] = Vector([model.intent], model.arms.bounds)
        return vectors


class DecisionsAssembly(Assembly):
    """A routine before each decision, and one after the last, for the kernels of `turns`.

    After the slots that `episodes` names come the feedback and the record.
    """

    def __init__(self, model: IntervenedModel, options: Options) -> None:
        super().__init__(model, options)
        self._situations = options.situation or ((),) * len(model.stages)
        intents = [stage.intent for stage in model.stages if stage.intent]
        needed = model.system.ancestors([model.reward, *self.feedback, *options.record, *intents, *model.arms.targets])
        due: list[list[str]] = [[] for _ in range(len(model.stages) + 1)]
        for name in needed:
            due[model.turn_of[name]].append(name)
        routines = [
            Routine(model.network, model.system, model.probe, variables, derived=self._shown(stage, situation))
            for variables, stage, situation in zip(due, model.stages, self._situations, strict=False)
        ]
        routines.append(Routine(model.network, model.system, model.probe, due[-1], model.reward, self._kept))
        fixed = [f"@slot {number}" for number in range(FIRST_FREE_SLOT, FIRST_CARRIED)]
        self.compiled = compile_system(*routines, pinned=[*fixed, *self._kept, _UNREAD, *(s.arm for s in model.stages)])
        finite = model.network.values
        self.feedback_slots = slice(FIRST_CARRIED, FIRST_CARRIED + sum(name in finite for name in self.feedback))
        self._kept_slots = sum(copy.name in finite for copy in self._kept.values())

    def turns(self, execute: int) -> Turns:
        """What the kernels need, with the address of `execute`."""
        model = self._model
        slots = self.compiled.assembler.slots
        views = [stage.observations.count if model.observations.count else 0 for stage in model.stages]
        situations = [math.prod(model.network.sizes(names)) for names in self._situations]
        stages = [
            (
                routine.start,
                slots[stage.arm if len(stage.arms) else _UNREAD],
                max(len(stage.arms) - 1, 0),
                slots[f"@view {stage.arm}"],
                views_before,
                slots[f"@intent {stage.arm}"],
                slots[f"@situation {stage.arm}"],
                situations_before,
            )
            for stage, routine, views_before, situations_before in zip(
                model.stages,
                self.compiled.routines[1:],
                itertools.accumulate(views, initial=0),
                itertools.accumulate(situations, initial=0),
                strict=False,
            )
        ]
        return Turns(
            execute=execute,
            arms=max(1, *(len(stage.arms) for stage in model.stages)),
            kept_slots=self._kept_slots,
            kept_registers=self._registers_of(list(self._kept)),
            stages=np.array(stages, np.int32),
        )

    def sources(self) -> Array:
        """The register of each element of each decision's observation, where those are vectors."""
        observations = self._model.observations
        sources = np.full((len(self._model.stages), observations.width), UNSEEN)
        for row, stage in zip(sources, self._model.stages, strict=True):
            for name, columns in stage.observations.columns.items():
                row[observations.columns[name]] = self.compiled.places[obs_vector(stage.arm)].registers[columns]
        return sources

    def _shown(self, stage: Stage, situation: tuple[str, ...]) -> dict[str, Derived]:
        assert stage.intent is not None
        seen = list(stage.observations.shapes)
        is_index = self._model.observations.count > 0
        shown: dict[str, Derived] = {
            f"@view {stage.arm}": Index(seen if is_index else ()),
            f"@intent {stage.arm}": Index([stage.intent] if len(stage.arms) else ()),
            f"@situation {stage.arm}": Index(situation),
        }
        if seen and not is_index:
            shown[obs_vector(stage.arm)] = Vector(seen)
        if not len(stage.arms):
            shown[intent_vector(stage.arm)] = Vector([stage.intent], stage.arms.bounds)
        return shown
