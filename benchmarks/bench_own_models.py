"""A user's own continuous model, written as expressions and as Python functions, through every interface."""

import gymnasium
import numpy as np
import torch
from causalrl.envs.suite.scbandit import StructuralCausalBanditEnv
from causalrl.scm.graph import CausalGraph
from causalrl.scm.mechanisms import FunctionalMechanism
from causalrl.scm.scm import StructuralCausalModel
from harness import Growth, Job, scaled
from stable_baselines3.common.vec_env import DummyVecEnv
from work import batched, single

import woulda
from woulda import SCM, Problem

ROWS, STEPS, SIZE = 100_000, 1000, 8
SAMPLING = {  # by the number of Python functions
    0: "The peer works in single precision, and each of our normal draws takes a whole Philox block.",
    1: "As for 8 expressions, and the function's own NumPy, in double precision, takes a fifth.",
    SIZE: "The functions' own NumPy, in double precision, takes 60% of our time. The peer's is in single.",
}
ONE_ROW = "The peer works on plain numbers. Most of our step is Python: the action, the arrays and `info`."
SAME_FUNCTIONS = "The peer runs the same NumPy as the functions do, and we add about 7 microseconds to each call."


class Model:
    """A chain of `SIZE` curved equations with a hidden cause, and a binary treatment X at its head.

    Each variable is `a * tanh(parent) + b * sin(other parent) + normal noise`.
    """

    def __init__(self, seed, size=SIZE):
        rng, names = np.random.default_rng(seed), ["U", "X", *(f"V{number}" for number in range(size))]
        self.terms = {
            name: (names[place - 1], names[rng.integers(place - 1)], *rng.uniform(-1, 1, 2).round(3).tolist())
            for place, name in enumerate(names[2:], 2)
        }
        self.reward = names[-1]

    def scm(self, python=0):
        """The last `python` equations are Python functions."""
        noise, equations = {"U": "normal(0, 1)"}, {"X": "U > 0"}
        for place, (name, (one, other, a, b)) in enumerate(self.terms.items()):
            equations[name] = f"{a} * tanh({one}) + {b} * sin({other}) + normal(0, 1)"
            if place >= len(self.terms) - python:
                noise[f"E{name}"] = "normal(0, 1)"
                source = f"lambda {one}, {other}, E{name}: {a} * np.tanh({one}) + {b} * np.sin({other}) + E{name}"
                equations[name] = eval(source)
        return SCM(noise=noise, equations=equations)

    def problem(self, python):
        return Problem(self.scm(python), action="X", reward=self.reward)

    def numpy(self, rng, rows, x=None):
        columns = {"U": rng.standard_normal(rows)}
        columns["X"] = (columns["U"] > 0) * 1.0 if x is None else x
        for name, (one, other, a, b) in self.terms.items():
            columns[name] = a * np.tanh(columns[one]) + b * np.sin(columns[other]) + rng.standard_normal(rows)
        return columns

    def causalrl(self):
        def curved(one, other, a, b):
            return FunctionalMechanism(
                [one, other], lambda pa, u: a * torch.tanh(pa[one]) + b * torch.sin(pa[other]) + u
            )

        mechanisms = {name: curved(*term) for name, term in self.terms.items()}
        mechanisms["U"] = FunctionalMechanism([], lambda pa, u: u)
        mechanisms["X"] = FunctionalMechanism(["U"], lambda pa, u: (pa["U"] > 0).float())
        graph = CausalGraph([(parent, name) for name, each in mechanisms.items() for parent in each.parents])
        return StructuralCausalModel(graph, mechanisms, dict.fromkeys(mechanisms, torch.distributions.Normal(0.0, 1.0)))

    def causalrl_env(self):
        scm = self.causalrl()
        return StructuralCausalBanditEnv(scm, scm.graph, self.reward, ["X"], {"X": [0, 1]}, n_mc=1)


def numpy_ucb(model, runs, seed):
    """UCB across runs, with the model written out by hand. It keeps no regret."""
    rng, each = np.random.default_rng(seed), np.arange(runs)
    totals, counts = np.zeros((2, runs, 2))
    for step in range(STEPS):
        arms = (totals / counts + np.sqrt(2 * np.log(step) / counts)).argmax(axis=1) if step > 1 else each * 0 + step
        totals[each, arms] += model.numpy(rng, runs, arms * 1.0)[model.reward]
        counts[each, arms] += 1


def sampling_jobs(model, form, python, seed):
    scm, peer, rng = model.scm(python), model.causalrl(), np.random.default_rng(seed)
    peers = {"causalrl (float32)": lambda: peer.see(ROWS, seed=seed), "NumPy": lambda: model.numpy(rng, ROWS)}
    yield Job(
        f"{form}: sample {ROWS:,} rows",
        lambda: scm.sample(ROWS, seed),
        peers,
        repeats=5,
        once=True,
        why=SAMPLING[python],
    )
    yield Job(
        f"{form}: sample 1 row, 200 times",
        lambda: [scm.sample(1, seed + call) for call in range(200)],
        {"causalrl": lambda: [peer.see(1, seed=seed + call) for call in range(200)]},
        why="Calling the functions takes about 40% of the time, and making the table as much.",
    )


def playing_jobs(model, form, python, seed):
    problem, rng = model.problem(python), np.random.default_rng(seed)
    actions = rng.integers(2, size=(STEPS, 1024))
    one, few, why = actions[:, 0].tolist(), actions[:, :16], SAME_FUNCTIONS * bool(python)
    yield Job(
        f"{form}: gymnasium.make, 1,000 steps",
        single(gymnasium.make("woulda/Model-v0", path=problem), one),
        {
            "causalrl": scaled(single(model.causalrl_env(), one[:100]), 10),
            "NumPy, with no interface": lambda: [model.numpy(rng, None, float(action)) for action in one],
        },
        why=why or ONE_ROW,
    )
    yield Job(
        f"{form}: sb3_env, 16 x 1,000 steps",
        batched(woulda.sb3_env(problem, 16), few),
        {
            "DummyVecEnv of causalrl": scaled(batched(DummyVecEnv([model.causalrl_env] * 16), few[:10]), 100),
            "NumPy, with no interface": lambda: [model.numpy(rng, 16, row * 1.0) for row in few],
        },
        why=why,
    )
    yield Job(
        f"{form}: make_vec, 1,024 x 200 steps",
        batched(gymnasium.make_vec("woulda/Model-v0", 1024, path=problem), actions[:200]),
        {"NumPy, with no interface": lambda: [model.numpy(rng, 1024, row * 1.0) for row in actions[:200]]},
        why=why,
    )
    for runs in (1, 1000):
        yield Job(
            f"{form}: run ucb, {runs:,} x 1,000 steps",
            lambda runs=runs: woulda.run(problem, ["ucb"], runs=runs, steps=STEPS, seed=seed),
            {"NumPy across runs": lambda runs=runs: numpy_ucb(model, runs, seed)},
            why=why,
        )


def jobs(seed):
    torch.set_num_threads(1)
    model = Model(seed)
    for form, python in {"8 expressions": 0, "1 function in 8": 1, "8 functions": SIZE}.items():
        yield from sampling_jobs(model, form, python, seed)
        yield from playing_jobs(model, form, python, seed)
    scm, peer = model.scm(), model.causalrl()
    yield Job(
        f"8 expressions: do, then sample {ROWS:,} rows",
        lambda: scm.do(X=1).sample(ROWS, seed),
        {"causalrl (float32)": lambda: peer.do({"X": 1.0}).see(ROWS, seed=seed)},
        repeats=5,
        once=True,
        why="As for sampling alone, and 30% goes on checking the new model and writing its program.",
    )

    def variables(factor):
        large = Model(seed, 100 * factor)
        return lambda: single(gymnasium.make("woulda/Model-v0", path=large.problem(10 * factor)), [0, 1] * 50)()

    def length(factor):
        terms = " + ".join(f"sin({term} * X)" for term in range(200 * factor))
        return lambda: SCM(equations={"X": "normal(0, 1)", "Y": terms}).sample(1000, seed)

    yield Growth("build and play 1,000 variables, 100 of them functions", variables)
    yield Growth("build and sample an expression of 2,000 terms", length)
