"""A problem as a program of three routines: before the action, after it, and `[initial]`."""

import math

from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, PHASE, IntervenedModel, following
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.episodes import FIRST_CARRIED, Layout
from woulda.scm_core.kernels import CopyOf, Derived, Index, IsTrue, Routine, Vector, compile_system
from woulda.scm_core.language.expression import previous

BEFORE, AFTER, START = range(3)
WHEN = ("now", "last")  # what an agent is shown: before its next action, and after its last in the same episode


def assemble(model: IntervenedModel, options: Options) -> "Assembly":
    """A problem's program, made once."""
    return _assembled(model, Options(feedback=options.feedback, record=options.record, situation=options.situation))


@cached_in_owner
def _assembled(model: IntervenedModel, options: Options) -> "Assembly":
    return Assembly(model, options)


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
    """The `compiled` routines, with their outputs where the kernels of `episodes` look for them.

    After the slots that those name come `prev(V)`, any vectors that are shown, and the feedback and the record.
    """

    def __init__(self, model: IntervenedModel, options: Options) -> None:
        self._model = model
        self._options = options
        self.feedback = model.feedback if options.feedback else ()
        self._kept = {kept(name): CopyOf(name) for name in (*self.feedback, *options.record)}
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
        if options.situation:
            derived["@situation"] = Index(options.situation)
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

    def _registers_of(self, names: list[str]) -> int:
        places = [self.compiled.places[name] for name in names]
        return sum(math.prod(place.shape) for place in places if place.values is None)
