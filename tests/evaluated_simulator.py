"""The simulator's oracle: NumPy's evaluator on every equation, and the course of an episode as the manual states it.

It shares the model's equations and the noise with the simulator, and none of its code.
"""

import numpy as np

from woulda import Step, WouldaError
from woulda.envs.intervened import ARM, PHASE, following
from woulda.scm_core.noise import AddressedNoise

ATTEMPTS = 10_000


class EvaluatedSimulator:
    """Runs of a problem, with the arguments of `Problem.simulate`."""

    def __init__(self, problem, runs, seed, options):
        self.problem, self.model, self.seed, self.options = problem, problem.intervened, seed, options
        self.runs, self.size = np.asarray(runs), len(runs)
        self.episode = np.zeros(self.size, int) + options.episode
        self.t = np.zeros(self.size, int)
        late = {*self.model.system.descendants([ARM]), *map(following, problem.scm.carried)}
        self.before = [name for name in self.model.system.equations if name not in late]
        self.after = [name for name in self.model.system.equations if name in late]
        self.carried = {}
        self.draw_starts(np.arange(self.size))
        if options.scenario:
            self.carried |= {f"prev({name})": np.array(given) for name, given in options.scenario.start.items()}
        self.values = self.before_acting(np.arange(self.size))

    @property
    def situation(self):
        index = np.zeros(self.size, int)
        for name in sum(self.options.situation, ()):
            listed = self.problem.finite_values[name].tolist()
            index = index * len(listed) + [listed.index(value) for value in self.values[name].tolist()]
        return index

    def peek(self, name):
        return self.values[name]

    def step(self, actions):
        problem, everyone, t = self.problem, np.arange(self.size), self.t.copy()
        actions = problem.arms.check(actions, self.size)
        obs, natural = self.shown(self.values, self.size)
        values = {**self.values, ARM: actions}
        self.model.system.run(values, self.size, self.noise(everyone, t), self.after)
        self.recorded = {name: values[name] for name in self.options.record}
        feedback = {name: values[name] for name in problem.feedback if self.options.feedback}
        self.carried = {f"prev({name})": values[following(name)] for name in problem.scm.carried}

        self.t += 1
        terminated = self.t == problem.horizon
        if problem.roles.terminal:
            terminated |= values[problem.roles.terminal] != 0
        truncated = ~terminated & ((self.t == problem.time_limit) | (self.t == self.options.time_limit))

        # An episode that has terminated draws nothing more, so only what it hands on has changed.
        next_obs, next_natural = self.shown(values | self.carried, self.size)
        going_on = np.flatnonzero(~terminated)
        if len(going_on):
            next_obs[going_on], next_natural[going_on] = self.shown(self.before_acting(going_on), len(going_on))

        ended = np.flatnonzero(terminated | truncated)
        self.episode[ended] += 1
        self.t[ended] = 0
        self.draw_starts(ended)
        self.values = self.before_acting(everyone)
        intent, next_intent = (natural, next_natural) if self.options.intent else (None, None)
        reward = values[problem.reward].astype(float)
        return Step(obs, intent, actions, reward, feedback, next_obs, next_intent, terminated, truncated, t)

    def draw_starts(self, lanes):
        """Draw `prev(V)` for some runs, again where `require` fails. Each attempt has the noise of one step."""
        for attempt in range(ATTEMPTS):
            if not len(lanes) or not self.problem.scm.carried:
                return
            drawn = {}
            self.model.start.run(drawn, len(lanes), self.noise(lanes, np.full(len(lanes), attempt)))
            allowed = drawn.get("require", np.ones(len(lanes))) != 0
            for name in self.problem.scm.carried:
                first = drawn[following(name)]
                old = self.carried.get(f"prev({name})", first)
                merged = old.astype(np.result_type(old, first))
                merged[lanes[allowed]] = first[allowed]
                self.carried[f"prev({name})"] = merged
            lanes = lanes[~allowed]
        raise WouldaError("`require` was false")

    def before_acting(self, lanes):
        """All that the action cannot affect, in some runs. A model never sees a `t` past its own limit."""
        limit, drift = self.problem.horizon or self.problem.time_limit, self.problem.roles.drift
        values = {name: column[lanes] for name, column in self.carried.items()}
        values["t"] = np.minimum(self.t[lanes], limit - 1) if limit else self.t[lanes]
        if drift:
            phases = max(len(listed) for name, listed in drift.items() if name != "every")
            values[PHASE] = self.episode[lanes] // drift["every"] % phases
        self.model.system.run(values, len(lanes), self.noise(lanes, self.t[lanes]), self.before)
        return values

    def shown(self, values, rows):
        """The observation, and the natural action."""
        arms, intent = self.problem.arms, self.model.intent
        if intent is None:
            natural = np.zeros(rows, int) if len(arms) else np.tile(arms.bounds[0], (rows, 1))
        elif len(arms):
            natural = np.array([arms.index(**{arms.targets[0]: value}) for value in values[intent].tolist()])
        else:
            natural = np.clip(values[intent][:, None], *arms.bounds)
        return self.problem.observations.encode(values, rows), natural

    def noise(self, lanes, step):
        address = np.array([self.runs[lanes], self.episode[lanes], step], np.int32)
        given = self.options.scenario.noise if self.options.scenario else {}
        return AddressedNoise(self.seed, self.options.stream, address, given, lanes)
