import inspect
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO

import woulda
from woulda import Problem, WouldaError
from woulda.agents.deep._actor_critic import ActorCritic, _Amounts
from woulda.agents.deep.fast_ppo import fast_ppo
from woulda.agents.protocol import BatchRng
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play, trace
from woulda.experiments.play.match import Match

QUICK = {"name": "fast-ppo", "learning_rate": 0.01, "n_epochs": 4}
UNUSUAL = {
    "learning_rate": lambda left: 0.001 + 0.01 * left,
    "clip_range": 0.05,
    "clip_range_vf": 0.1,
    "ent_coef": 0.1,
    "vf_coef": 0.3,
    "gamma": 0.8,
    "gae_lambda": 0.7,
    "batch_size": 23,
    "policy_kwargs": {"net_arch": {"pi": [8], "vf": [6, 5]}, "activation_fn": torch.nn.ELU, "log_std_init": 0.5},
}
TASKS = {
    "truncated": lambda: Problem.load("medical", time_limit=5),
    "continuous": lambda: Problem.load("shaky-hand", horizon=5),
    "several entries": lambda: Problem.load("linear-soft", nodes=20),
    "decisions": lambda: Problem.load("oil-wildcatter"),
}


def match(problem, options, runs, steps=48):
    return Match(Setting(problem, AgentSpec.parse(options), steps), runs)


def in_library_order(networks, policy, run):
    """Each of a run's tensors, beside the one that stands for it in Stable-Baselines3's policy."""
    extractor = policy.mlp_extractor
    for network, layers in [
        (networks.actor, [*extractor.policy_net[::2], policy.action_net]),
        (networks.critic, [*extractor.value_net[::2], policy.value_net]),
    ]:
        left = network.weights[run].detach()
        for theirs in (each for layer in layers for each in (layer.weight, layer.bias)):
            yield left[: theirs.numel()].reshape(*theirs.shape[1:], -1).movedim(-1, 0), theirs
            left = left[theirs.numel() :]
    for log_std in networks.law.parameters:
        yield log_std[run, 0].detach(), policy.log_std


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize(
    ("task", "options", "rollouts"),
    [
        ("truncated", {"intent": True}, 1),
        ("continuous", {}, 1),
        ("truncated", UNUSUAL, 2),
        ("continuous", UNUSUAL | {"intent": True}, 2),
        ("several entries", UNUSUAL, 2),
        ("decisions", {"normalize_advantage": False, "max_grad_norm": 1e6, "batch_size": 8}, 2),
    ],
)
def test_from_the_same_weights_and_draws_it_ends_with_the_weights_of_stable_baselines(
    task, options, rollouts, monkeypatch
):
    problem, options = TASKS[task](), {"n_envs": 4, "n_steps": 6, **options}
    ours = match(problem, {"name": "fast-ppo", **options}, range(3), 24 * rollouts + 4)
    theirs = match(problem, {"name": "ppo", **options}, range(1, 2), 24 * rollouts + 4)
    networks, policy = ours.player.agent.networks, theirs.player.agent.model.policy
    first = []
    for own, other in in_library_order(networks, policy, 1):
        other.data.copy_(own)
        first.append(own.clone())

    actions, draw = [], networks.law.draw
    monkeypatch.setattr(networks.law, "draw", lambda *given: actions.append(draw(*given)) or actions[-1])
    shuffler = pickle.loads(pickle.dumps(networks._generators[1]))
    ours.finish()

    shape = (4, *ours.player.briefing.action_space.shape)
    replayed = iter([*actions, actions[0], actions[0]])  # It plays on for a step that does not count.
    monkeypatch.setattr(policy.action_dist, "sample", lambda: next(replayed)[1].reshape(shape))
    by_step = np.arange(24).reshape(4, 6).T.ravel()  # Its rows are in the order of copies.
    monkeypatch.setattr(np.random, "permutation", lambda rows: by_step[shuffler.permutation(rows)])
    theirs.finish()

    pairs = list(in_library_order(networks, policy, 1))
    moved = max((own - start).abs().max() for (own, _), start in zip(pairs, first, strict=True))
    apart = max((own - other).abs().max() for own, other in pairs)
    assert moved > 1e-3
    assert apart < moved * 1e-3


def test_its_defaults_are_the_librarys():
    theirs = inspect.signature(PPO).parameters
    for name, own in list(inspect.signature(fast_ppo).parameters.items())[2:-1]:
        assert name in ("n_envs", "n_steps", "gamma", "device") or own.default == theirs[name].default


def test_it_starts_as_the_library_does():
    problem = Problem.load("windy-cartpole")
    networks = match(problem, "fast-ppo", range(2)).player.agent.networks
    policy = match(problem, "ppo", range(1)).player.agent.model.policy
    for own, other in in_library_order(networks, policy, 1):
        singular = (torch.linalg.svdvals(torch.atleast_2d(each.detach())) for each in (own, other))
        assert torch.allclose(*singular, atol=1e-5)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 1, 2]), spaces.Box(-9, 9, (2,))])
def test_actions_are_drawn_from_the_law_that_scores_them(space):
    options = match(Problem.load("medical"), {**QUICK, "policy_kwargs": {"log_std_init": -1}}, range(1))
    law = ActorCritic(spaces.Discrete(1), space, [np.random.default_rng(0)], options.player.agent.networks.options).law
    outputs = torch.linspace(-1, 2, law.outputs).expand(1, 20_000, -1)
    with torch.no_grad():
        drawn = law.draw(outputs, BatchRng(np.int64(0), np.arange(1)))
        assert abs(law.log_probs(outputs, drawn).mean() + law.entropies(outputs).mean()) < 0.02


@pytest.mark.parametrize("task", ["truncated", "continuous"])
def test_a_run_is_the_same_in_any_batch(task):
    setting = Setting(TASKS[task](), AgentSpec.parse({**QUICK, "intent": True}), 256)
    together, alone = play(setting, range(3)).finals, play(setting, range(2, 3)).finals
    assert len(set(together["reward"])) == 3
    for metric, values in alone.items():
        assert values[0] == pytest.approx(together[metric][2], rel=1e-3)


def test_it_learns_to_go_against_its_intent_only_if_it_sees_it():
    agents = [{**QUICK, "intent": True, "label": "sees"}, {**QUICK, "label": "blind"}]
    results = woulda.run("inevitable-regret", agents, runs=4, steps=600)
    assert [results.mean(label, "simple_regret") for label in ("sees", "blind")] == [0, 0.5]


def test_a_trained_agent_recommends_is_a_policy_and_can_be_pickled():
    problem = Problem.load("inevitable-regret")
    trained = pickle.loads(pickle.dumps(woulda.train(problem, {**QUICK, "intent": True}, steps=600)))
    assert [trained.recommend(0, intent).item() for intent in (0, 1)] == [1, 0]
    assert trained.recommend([0, 0, 0], [1, 1, 0], [0, 0, 0]).tolist() == [0, 0, 1]
    assert trained.act(0, 1).item() == 0
    assert problem.value(trained.recommend) == 1
    with pytest.raises(WouldaError, match="Invalid intent"):
        trained.recommend(0, None)


def test_a_trained_agent_reads_a_continuous_intent():
    trained = woulda.train(TASKS["continuous"](), {**QUICK, "intent": True}, steps=64)
    obs = np.zeros((2, trained.briefing.observations.width))
    low, high = trained.recommend(obs, [[-1.0], [1.0]], [0, 0])
    assert low != high
    assert trained.recommend(obs[0], [1.0], 0) == pytest.approx(high, abs=1e-6)
    with pytest.raises(WouldaError, match="Give the intent"):
        trained.recommend(obs[0], None, 0)


@pytest.mark.parametrize(("name", "shape"), [("CartPole-v1", ()), ("FrozenLake-v1", ()), ("Pendulum-v1", (1,))])
def test_a_trained_agent_plays_in_its_environment_and_answers_many_at_once(name, shape):
    trained, env = woulda.train(name, {**QUICK, "n_envs": 1}, steps=4), gymnasium.make(name)
    obs, _ = env.reset(seed=0)
    action = trained.recommend(obs, None, 0)
    assert action.shape == trained.act(obs, None, 0).shape == shape
    assert env.step(action)[0] in env.observation_space
    for count in (1, 3):
        assert trained.recommend([obs] * count, None, 0) == pytest.approx(np.array([action] * count), abs=1e-6)
    for wrong in (np.full(8, 0.5), np.zeros((0, 4)), [np.zeros((2, 2)), np.zeros((2, 3))]):
        with pytest.raises(WouldaError, match=r"Invalid obs|rows of obs"):
            trained.recommend(wrong, None, 0)


def test_an_agent_with_schedules_is_stored_with_pickle_and_can_still_be_saved(tmp_path):
    schedules = dict.fromkeys(["learning_rate", "clip_range", "clip_range_vf"], lambda left: 0.1 * left)
    trained = woulda.train("medical", QUICK | schedules, steps=64)
    stored = pickle.loads(pickle.dumps(trained))
    assert stored.networks.actor.weights.equal(trained.networks.actor.weights)
    assert stored.recommend([0, 1], None, 0).tolist() == trained.recommend([0, 1], None, 0).tolist()
    stored.save(tmp_path / "a")
    loaded = woulda.train("medical", QUICK | schedules | {"load": tmp_path / "a"}, steps=0)
    assert loaded.networks.actor.weights.equal(trained.networks.actor.weights)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"device": torch.device("cpu"), "policy": "MlpPolicy", "verbose": 0, "target_kl": None}, {}),
        ({"policy_kwargs": {"net_arch": None}}, {}),
        ({"policy_kwargs": {"net_arch": [{"pi": [8], "vf": [8]}]}}, {"policy_kwargs": {"net_arch": [8]}}),
        ({"max_grad_norm": np.inf, "clip_range": np.inf}, {"max_grad_norm": 1e30, "clip_range": 1e30}),
        ({"learning_rate": 0}, {"n_steps": 2048}),
    ],
)
def test_it_takes_the_values_that_ppo_takes(given, same):
    first, second = (woulda.train("medical", QUICK | options, steps=64).networks for options in (given, same))
    assert first.actor.weights.equal(second.actor.weights)


def test_a_run_is_traced_in_the_batch_that_it_was_played_in(tmp_path, monkeypatch):
    """Here the size of the batch moves the actions on any processor. The folder grows by a batch of another size."""
    draw = _Amounts.draw
    monkeypatch.setattr(_Amounts, "draw", lambda law, outputs, rng: draw(law, outputs, rng) + 1e-4 * len(outputs))
    agent = {**QUICK, "label": "fast", "learning_rate": lambda left: 0.01 * left}  # Code makes it verify the folder.
    for runs in (2, 3):
        results = woulda.run("shaky-hand", [agent], runs=runs, steps=72, out=tmp_path)
    assert not results.notes.unverified
    traces = [results.trace("fast", run) for run in range(3)]
    assert np.mean([steps["reward"].mean() for steps in traces]) == pytest.approx(results.mean("fast", "reward"))
    assert all(steps["step"].to_list() == list(range(72)) for steps in traces)


def test_a_trace_in_a_batch_is_that_of_the_run_alone():
    setting = Setting(TASKS["truncated"](), AgentSpec.parse({**QUICK, "n_steps": 2048}), 100)
    assert trace(setting, 5, among=range(4, 7)).equals(trace(setting, 5))


@pytest.mark.parametrize("name", ["fast-ppo", "cf-gps", "cloning", "causal-cloning", "offline-dqn", "causal-dqn"])
def test_every_agent_with_a_network_takes_a_device_and_is_traced_in_its_batch(name):
    agent = AgentSpec.parse({"name": name, "device": torch.device("cpu")})
    assert agent.parameters == {"device": "cpu"}
    assert agent.may_round_by_batch


class Lamp(gymnasium.Env):
    """It pays for saying whether a picture is bright. A dict also holds a number that tells nothing."""

    action_space = spaces.Discrete(2)

    def __init__(self, in_dict):
        picture = spaces.Box(0, 255, (36, 36, 1), np.uint8)
        self.observation_space = spaces.Dict(wall=picture, dial=spaces.Box(0, 1)) if in_dict else picture

    def shown(self, lit):
        picture = np.full((36, 36, 1), 255 * lit, np.uint8)
        return picture if self.observation_space.shape else {"wall": picture, "dial": np.ones(1, np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = int(self.np_random.integers(2))
        return self.shown(self.lit), {}

    def step(self, action):
        return self.shown(self.lit), float(action == self.lit), True, False, {}


@pytest.mark.parametrize("in_dict", [False, True])
def test_it_learns_from_the_pictures_of_a_gymnasium_environment(in_dict):
    trained = woulda.train({"gym": Lamp, "in_dict": in_dict}, {**QUICK, "learning_rate": 0.001}, steps=256)
    assert [trained.recommend(Lamp(in_dict).shown(lit), None, 0).item() for lit in (0, 1)] == [0, 1]


def test_it_says_when_no_rollout_was_whole():
    assert "learned nothing" in woulda.train("medical", {**QUICK, "n_steps": 2048}, steps=64).conclusions[0]
    assert not woulda.train("medical", QUICK, steps=64).conclusions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_kl": 0.1}, "target_kl can only be None, not 0.1. Remove it, or use 'ppo'"),
        ({"verbose": 1}, "verbose can only be 0"),
        ({"max_grad_norm": np.nan}, "max_grad_norm"),
        ({"learning_rate": np.inf}, "learning_rate is inf"),
        ({"policy_kwargs": {"net_arch": [8, {"pi": [8]}]}}, "share no layers"),
        ({"learning_rte": 0.1}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "learning_rate: .*a number from 0 up"),
        ({"clip_range": lambda left: -left}, "clip_range is -1.0"),
        ({"policy_kwargs": {"squash_output": True}}, "use 'ppo', or give only 'net_arch'.*squash_output"),
        ({"policy_kwargs": {"activation_fn": torch.nn.PReLU}}, "one of 'Tanh'"),
        ({"batch_size": 1}, "two steps in a minibatch"),
        ({"n_steps": 10**7}, "Lower n_steps"),
        ({"policy_kwargs": {"net_arch": [4096, 4096]}}, "Use smaller layers"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"learning_rate": 1e38}, "no longer finite"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(WouldaError, match=message):
        woulda.train("medical", QUICK | options, steps=128)
