"""What is played, and what of it the agent is given."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.generators import seeded_generators
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.agents.base import BaseAgent
from woulda.agents.briefed import considered_arms
from woulda.agents.inspection import left_for_update
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import AgentSpec
from woulda.envs.briefing import Briefing
from woulda.envs.caching import cached_in_owner
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.observations import Observations, as_vectors, flattened
from woulda.envs.offline_data import LogSizes, grant_logs, pooled, without_feedback
from woulda.envs.parent_laws import parent_laws
from woulda.envs.problem import Problem, require_model
from woulda.envs.simulator import Options
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.play.curriculum import SourceTask, require_fit
from woulda.experiments.play.instances import Instances
from woulda.experiments.play.own_metrics import StepFunction
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import noise_key


@dataclass(frozen=True)
class Setting:
    """An agent on a problem for `steps`, with the `logs` and `model` that the study grants.

    Steps reach the agent `batch` at a time, once `delay` more have been played. The agent first plays the source
    tasks of the `curriculum`, whose steps are not scored. A bandit with steps has a `final_return` only `with_return`.

    Where each run has one of some `instances`, `problem` is the first run's, and `of_run` gives what is played.
    `variants` then holds the changes that turn an instance into the problem of a domain of the logs or of a source
    task, by its place among those. `metrics` are users' functions of a step, and `board` is a folder for TensorBoard.
    """

    problem: BaseProblem
    agent: AgentSpec
    steps: int
    seed: int = 0
    logs: LogSizes = field(default_factory=LogSizes)
    model: Problem | None = None
    delay: int = 0
    batch: int = 1
    curriculum: tuple[SourceTask, ...] = ()
    with_return: bool = False
    metrics: Mapping[str, StepFunction] = field(default_factory=dict)
    evaluate_every: int | None = None
    board: Path | None = None
    instances: Instances | None = None
    variants: Mapping[int, Mapping[str, object]] = field(default_factory=dict)

    def of_run(self, run: int) -> "Setting":
        """The setting with that run's instance, and with all that is derived from the instance."""
        if self.instances is None:
            return self
        problem = self.instances.get(self.seed, run)
        grants_own = isinstance(self.problem, Problem) and self.model and self.model is self.problem.granted_model
        model = require_model(problem, "to grant").granted_model if grants_own else self.model
        varied = {
            place: require_model(problem, "whose parameters could be set").with_parameters(**changes)
            for place, changes in self.variants.items()
        }
        domains = [
            domain.model_copy(update={"problem": varied.get(place, domain.problem)})
            for place, domain in enumerate(self.logs.sources)
        ]
        tasks = [
            task._replace(problem=varied.get(place, task.problem))
            for place, task in enumerate(self.curriculum, len(domains))
        ]
        for domain in domains:
            domain.check(problem)
        for task in tasks:
            require_fit(task.problem, problem)
        logs = self.logs.model_copy(update={"sources": tuple(domains)}) if domains else self.logs
        return replace(self, problem=problem, model=model, logs=logs, curriculum=tuple(tasks), instances=None)

    @property
    def problem_hash(self) -> str:
        """A hash of its problem, or of what makes its instances."""
        if self.instances is None:
            return self.problem.fingerprint
        return fingerprint([self.instances.function, self.instances.parameters, self.problem.fingerprint])

    def seeded(self, runs: range) -> AbstractContextManager[None]:
        """The context in which to build and play the agent of a batch. A user's class in torch is seeded."""
        if not self.agent.entry.uses_torch:
            return nullcontext()
        return seeded_generators(int(noise_key(self.seed, "torch", str(runs[0]))) % 2**63)

    @property
    def source_steps(self) -> int:
        """The steps of its curriculum."""
        return sum(task.steps for task in self.curriculum)

    @property
    def waiting_numbers(self) -> int:
        """About how many numbers one run's steps hold while they wait for the agent."""
        return (self.delay + self.batch - 1) * self._step_numbers

    @property
    def kept_numbers(self) -> int:
        """The same, with the steps that the agent keeps to fit a model to."""
        return self.waiting_numbers + self.learns_model * (self.source_steps + self.steps) * self._step_numbers

    @property
    def _step_numbers(self) -> int:
        problem = self.problem
        width = len(Step._fields) + 2 * problem.observations.width + len(problem.feedback)
        return width + 2 * len(problem.arms) * problem.masked

    @property
    def intent(self) -> bool:
        """Whether the agent sees its intent."""
        wanted = self.agent.access.intent
        return self.problem.reveals_intent if wanted is None else wanted

    @property
    def gives_mask(self) -> bool:
        """Whether the agent is told which arms are worth playing.

        A built-in one that passed over an arm only when it acts would go on planning with that arm's untested value.
        """
        return self.agent.entry.masks or not self.agent.is_built_in

    @property
    def shown(self) -> Options:
        """What a simulator shows the agent. A mask that is only offered goes to the agent that is named for it."""
        return Options(
            intent=self.intent, feedback=self.agent.access.feedback, offered_mask=self.agent.name == "maskable-ppo"
        )

    @property
    def flattens(self) -> bool:
        """Whether the agent gets vectors in place of the problem's dicts or images."""
        is_structured = self.problem.observations.structure is not None
        return is_structured and self.agent.access.observe and not self.agent.entry.structured

    @property
    def has_logs(self) -> bool:
        """Whether logs are both granted and wanted."""
        has_use = self.agent.entry.learns == "never" or self.learns_model
        return bool(self.agent.access.logs and has_use and self.logs.granted())

    @property
    def granted_model(self) -> Problem | None:
        """The study's model, or else the problem's own if the agent insists or the problem brings one to grant."""
        problem = self.problem
        wanted = self.agent.access.model
        if wanted in (False, "learned"):
            return None
        if self.model:
            return self.model
        if wanted or (isinstance(problem, Problem) and problem.hooks.model):
            return require_model(problem, "to grant").granted_model
        return None

    @property
    def learns_model(self) -> bool:
        """Whether the agent fits a model of its own."""
        agent = self.agent
        return agent.access.model == "learned" or (agent.entry.learns == "unless granted" and not self.granted_model)

    @property
    def given(self) -> list[str]:
        """What the agent gets besides its rewards and the problem's description, in the words of the tables."""
        problem, access = self.problem, self.agent.access
        gets = {
            self._model_kind(): self.learns_model or self.granted_model,
            "true parent laws": access.parents,
            "pooled logs" if access.logs == "pooled" else "logs": self.has_logs,
            "curriculum": self.curriculum,
            "base bandit": self.agent.is_built_in and "base" in self.agent.options,
            "saved agent": access.load,
            "intent": self.intent,
            "observations": access.observe and (problem.observations.shapes or problem.observations.structure),
            "feedback": access.feedback and problem.feedback,
        }
        return [name for name, has in gets.items() if has]

    def _model_kind(self) -> str:
        problem, model = self.problem, self.granted_model
        if model is None:
            return "learned model"
        if problem.scm and _equations_hash(model.scm) == _equations_hash(problem.scm):
            return "true model"
        brings_one = isinstance(problem, Problem) and problem.hooks.model
        is_own = brings_one and model.fingerprint == require_model(problem, "to grant").granted_model.fingerprint
        return "mistaken model" if is_own else "granted model"


@dataclass(frozen=True)
class Player:
    """An agent, built for a batch of runs, and the translation between its terms and the problem's.

    Its action k is the problem's arm `menu[k]`, if there is a menu. Unless it `observes`, every observation is 0.
    Unless it `takes_mask` it is given none. `mask_of(obs)` is a model's, for questions that come without one.
    If there are observations to `flatten`, it gets them as vectors.
    """

    agent: BaseAgent
    menu: Array | None
    observes: bool
    takes_mask: bool
    mask_of: Callable[[Array], Array] | None
    flatten: Observations | None = None

    @classmethod
    def of(cls, setting: Setting, runs: range) -> "Player":
        """Brief and build the agent, or say why it does not suit the problem."""
        try:
            briefing, menu = _brief(setting, runs)
            agent = setting.agent.build(briefing, BatchRng(noise_key(setting.seed, "agent"), np.array(runs)))
            if setting.problem.drift_cycle:
                require(
                    agent.copies == 1,
                    "one episode at a time under drift. Try n_envs = 1, or for a policy search episodes = 1",
                )
        except WouldaError as error:
            raise WouldaError(
                f"Agent {setting.agent.label!r} does not suit {setting.problem.name!r}. {error}"
            ) from None
        problem = setting.problem
        mask_of = problem.intervened.mask if isinstance(problem, Problem) and problem.intervened.has_mask else None
        flatten = problem.observations if setting.flattens else None
        return cls(agent, menu, setting.agent.access.observe, setting.gives_mask, mask_of, flatten)

    @property
    def briefing(self) -> Briefing:
        """What the agent was told."""
        return self.agent.briefing

    @property
    def rows(self) -> int:
        """Runs times copies."""
        return self.briefing.runs * self.agent.copies

    def lanes(self, runs: range) -> tuple[Array, Array]:
        """The simulator's runs and first episodes. The copies of a run share out its episodes."""
        copies = self.agent.copies
        return np.repeat(runs, copies), np.tile(np.arange(copies) * (2**31 // copies), len(runs))

    def shown(self, obs: Array) -> Array:
        """The observation as the agent gets it."""
        if self.flatten:
            return as_vectors(self.flatten, obs)
        return obs if self.observes else np.zeros(len(obs), np.int32)

    def arms(self, actions: object) -> Array:
        """The agent's actions, checked, as the problem numbers them."""
        return self._on_menu(self.briefing.arms.check(actions, self.rows))

    def recommend(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """The agent's best guess, as the problem numbers it. There may be a first axis of questions."""
        if t.ndim == 1:
            intent, mask = (None if each is None else each[None] for each in (intent, mask))
            return np.asarray(self.recommend(obs[None], intent, t[None], mask)[0])
        return self._on_menu(self.agent.recommend_each(*self._questions(obs, intent, t, mask)))

    def tabulate(self, obs: Array, intent: Array | None, t: Array) -> tuple[Array, Array | bool]:
        """`BaseAgent.tabulate`, in the problem's terms."""
        answers, is_table = self.agent.tabulate(*self._questions(obs, intent, t, None))
        return self._on_menu(answers), is_table

    def mask(self, obs: Array, axes: int) -> Array | None:
        """The mask of some questions, which have so many `axes`, if the problem can tell it from their observations."""
        if self.mask_of is None:
            return None
        return self.mask_of(obs.reshape(-1, *obs.shape[axes:])).reshape(*obs.shape[:axes], -1)

    def _questions(
        self, obs: Array, intent: Array | None, t: Array, mask: Array | None
    ) -> tuple[Array, Array | None, Array, Array | None]:
        """What the agent may see of some questions, as `[question, row]`. One column may stand for all rows."""
        shape = len(t), self.rows
        if mask is None and self.takes_mask:
            mask = self.mask(obs, t.ndim)

        def for_each_row(given: Array) -> Array:
            return given if given.shape[:2] == shape else np.broadcast_to(given, shape + given.shape[2:])

        return (
            for_each_row(self.shown(obs)) if self.observes else np.zeros(shape, np.int32),
            for_each_row(intent) if self.briefing.intent and intent is not None else None,
            for_each_row(t),
            for_each_row(mask) if self.takes_mask and mask is not None else None,
        )

    def _on_menu(self, actions: Array) -> Array:
        return actions if self.menu is None else self.menu[actions]


def _brief(setting: Setting, runs: range) -> tuple[Briefing, Array | None]:
    problem = setting.problem
    access = setting.agent.access
    _require_suited(setting)
    briefing = Briefing.of(problem, len(runs), max(setting.source_steps + setting.steps, 1), setting.intent)
    menu = None if access.arms == "all" else _menu(problem, access.arms)
    logs = grant_logs(problem, setting.logs, runs, setting.seed) if setting.has_logs else None
    if logs and access.logs == "pooled":
        logs = pooled(logs)
    if logs and not access.feedback:
        logs = logs.map(lambda part: without_feedback(part, problem.feedback))
    if logs and (menu is not None or not access.observe):
        logs = logs.map(lambda part: _narrow(part, menu, access.observe))
    if setting.flattens:
        briefing = replace(briefing, observations=flattened(problem.observations))
        logs = logs and logs.map(lambda part: _with_vectors(part, problem.observations))
    model = setting.granted_model
    if model is not None:
        require(
            _numbering(model) == _numbering(problem),
            f"a model with the problem's actions and observations, in the same order, but {model.name!r} has others. "
            "List their values under [values]",
        )
    if not access.observe:
        blind = tuple(each._replace(sees=()) for each in briefing.decisions)
        briefing = replace(briefing, observations=Observations(), decisions=blind, features=None)
    if not (access.observe and setting.gives_mask):
        briefing = replace(briefing, allowed=None)
    briefing = replace(
        briefing,
        arms=briefing.arms if menu is None else briefing.arms.subset(menu),
        feedback=briefing.feedback if access.feedback else {},
        logs=logs,
        model=model,
        learns_model=setting.learns_model,
        parents=parent_laws(problem, menu) if access.parents else None,
        delay=setting.delay,
        batch=setting.batch,
    )
    return briefing, menu


def _equations_hash(scm: SCM) -> str:
    """One that ignores a model's name, the order of its equations, and whether a number is written as 1 or as 1.0."""

    def token(part: Expr) -> object:
        is_number = part.op == "constant" and part.value.dtype.kind in "biuf"
        return part.op, len(part.args), part.value.astype(float) if is_number else part.value

    systems = (sorted(system.equations.items()) for system in (scm.system, scm.start))
    return fingerprint([[(name, list(map(token, expr.walk()))) for name, expr in system] for system in systems])


def _require_suited(setting: Setting) -> None:
    """Refuse an agent that asks for what the problem lacks, or that cannot take what it gives."""
    problem, agent = setting.problem, setting.agent
    hidden = "hides it" if problem.arms.optional is False else "has none, since its arms are interventions"
    require(
        problem.reveals_intent or not setting.intent,
        f"to see the action that it was about to take, but the problem {hidden}. Use a blind agent, such as 'thompson'",
    )
    require(
        problem.has_natural_action
        or not (setting.has_logs and any(source.needs_natural_action for source in setting.logs.granted())),
        "logs, which a problem with no natural action cannot give. Pass logs = false",
    )
    require(
        problem.observations.has_fixed_size or not (agent.is_built_in and agent.access.observe),
        "observations of a fixed size. Pass observe = false, or use an agent of your own",
    )
    if setting.has_logs:
        _require_logged(setting)
    if setting.curriculum:
        _require_teachable(setting)
    if setting.waiting_numbers:
        _require_patient(setting)
    if problem.masked:
        require(agent.access.arms == "all", "all the arms, since the problem rules some out. Remove the option `arms`")
        remedy = "Use an agent that keeps to a mask, such as 'thompson', 'q-learning' or 'maskable-ppo'"
        if not agent.is_built_in:
            remedy = "Give its act and recommend a parameter `mask`"
        require(agent.entry.masks, f"every action to be allowed at every step. {remedy}")


def _require_logged(setting: Setting) -> None:
    """Refuse an agent that would read what a user's table lacks."""
    agent = setting.agent
    for name, words in setting.logs.lacking.items():
        if name == setting.problem.reward:
            remedy = "use an agent that reads none, such as 'cloning'"
            if not agent.is_built_in:
                remedy = "set reads_rewards = False in the class"
            require(
                not agent.entry.reads_rewards,
                f"the logs' rewards, but {words}. Say under `columns` which one it is, pass logs = false, or {remedy}",
            )
        else:
            require(
                not agent.access.feedback,
                f"the logs' feedback, but {words}. Say under `columns` which one it is, or pass feedback = false",
            )


def _require_teachable(setting: Setting) -> None:
    """Refuse an agent that would take a source task for the target, or that lacks there what it needs."""
    agent = setting.agent
    require(
        not agent.access.parents and (setting.granted_model is None or not agent.is_built_in),
        "every step to come from the problem whose laws it is given, so it cannot follow a curriculum. Race it in a "
        "part without one",
    )
    for task in setting.curriculum:
        require(
            task.problem.reveals_intent or not setting.intent,
            f"to see its intent, which the source {task.problem.name!r} hides. Reveal it there, or pass intent = false",
        )


def _require_patient(setting: Setting) -> None:
    """Refuse an agent that would be wrong if its steps came late."""
    agent = setting.agent
    require(
        agent.entry.waits,
        "to learn from each step before it plays the next. Remove delay and batch, or use an agent that can wait, such "
        "as 'thompson', 'linucb' or 'q-learning'",
    )
    require(
        setting.waiting_numbers <= MAX_TABLE_NUMBERS,
        f"the steps that wait to hold at most {MAX_TABLE_NUMBERS:,} numbers. Lower the delay or the batch",
    )
    kind = agent.entry.factory
    if isinstance(kind, type) and not getattr(kind, "waits", False):
        left = left_for_update(kind)
        require(
            left is None,
            f"each step at once, it seems: `update` reads self.{left}, which later calls of `act` will have replaced. "
            "Read it from the step, or keep it in a queue. If it does no harm, set waits = True in the class",
        )


@cached_in_owner
def _menu(problem: BaseProblem, choice: str) -> Array:
    """The arms that an agent considers, which depend on nothing but the problem."""
    return considered_arms(Briefing.of(problem, runs=1, steps=1), choice).astype(np.int32)


def _numbering(problem: BaseProblem) -> list[object]:
    """What a problem's actions and observations stand for."""
    arms, seen = problem.arms, problem.observations
    listed = [
        values.tolist() for values in (*arms.values.values(), *seen.values.values()) if seen.count or is_text(values)
    ]
    return [arms.space(), seen.space(), listed]


def _with_vectors(part: Episodes, observations: Observations) -> Episodes:
    """Logs whose dicts or images are vectors."""
    obs, next_obs = (as_vectors(observations, each) for each in (part.steps.obs, part.steps.next_obs))
    return replace(part, steps=part.steps._replace(obs=obs, next_obs=next_obs))


def _narrow(part: Episodes, menu: Array | None, observe: bool) -> Episodes:
    """Logs in the agent's terms: without the arms that it does not consider, or the observations that it ignores."""
    if menu is not None:
        part = part.at(np.flatnonzero(np.isin(part.steps.action, menu)))
        part = replace(
            part, steps=part.steps._replace(action=np.searchsorted(menu, part.steps.action).astype(np.int32))
        )
    if not observe:
        nothing = np.zeros(part.rows, np.int32)
        part = replace(part, steps=part.steps._replace(obs=nothing, next_obs=nothing.copy()))
    return part
