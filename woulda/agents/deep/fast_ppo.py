"""PPO on the batched network, under the option names of Stable-Baselines3."""

import inspect
from typing import Any

import numpy as np

from woulda.agents.base import BaseAgent
from woulda.agents.deep._inputs import PolicyInput
from woulda.agents.deep._ppo_options import (
    RUNS_TOGETHER,
    Count,
    Limit,
    PolicyOptions,
    PpoOptions,
    Schedule,
    Share,
    Weight,
)
from woulda.agents.deep.algorithms import Copies, default_gamma, default_n_steps, require_no_logs
from woulda.agents.networks.options import Device
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import Access, agent
from woulda.envs.briefing import Briefing
from woulda.errors import WouldaError, import_extra, suggest

_FIXED: dict[str, Any] = {  # Options of `ppo`, each with the one value that describes this agent.
    "policy": "MlpPolicy",
    "use_sde": False,
    "sde_sample_freq": -1,
    "stats_window_size": 100,
    "verbose": 0,
    "learn": True,
    **dict.fromkeys(["target_kl", "rollout_buffer_class", "rollout_buffer_kwargs", "tensorboard_log", "save"]),
}


@agent("fast-ppo", batch=RUNS_TOGETHER, tabular=False, structured=True)
def fast_ppo(
    briefing: Briefing,
    rng: BatchRng,
    n_envs: Copies = 8,
    learning_rate: Schedule = 3e-4,
    n_steps: Count | None = None,
    batch_size: Count = 64,
    n_epochs: Count = 10,
    gamma: Share | None = None,
    gae_lambda: Share = 0.95,
    clip_range: Schedule = 0.2,
    clip_range_vf: Schedule | None = None,
    normalize_advantage: bool = True,
    ent_coef: float = 0.0,
    vf_coef: Weight = 0.5,
    max_grad_norm: Limit = 0.5,
    policy_kwargs: PolicyOptions | None = None,
    device: Device = "cpu",
    **others: Any,
) -> BaseAgent:
    """Proximal policy optimisation (Schulman et al., 2017), which trains the networks of many runs in one pass.

    Its options and their defaults are those of `ppo`. `policy_kwargs` may hold `net_arch`, `activation_fn`,
    `ortho_init` and `log_std_init`. It needs the deep extra, and trains on torch's `device`.
    """
    for name, value in others.items():
        if name not in _FIXED:
            own = [*list(inspect.signature(fast_ppo).parameters)[2:-1], *Access.model_fields]
            raise WouldaError(f"It has no option {name!r}. {suggest(name, own)}")
        if not np.array_equal(value, _FIXED[name]):
            raise WouldaError(f"Its {name} can only be {_FIXED[name]!r}, not {value!r:.40}. Remove it, or use 'ppo'.")
    if "policy" in others and PolicyInput(briefing, 1).policy != others["policy"]:
        raise WouldaError("It reads images through convolutions, unlike 'MlpPolicy'. Remove policy, or use 'ppo'.")
    require_no_logs(briefing)
    n_steps = n_steps or default_n_steps(briefing, n_envs)
    require(
        min(batch_size, n_steps * n_envs) > 1 or not normalize_advantage,
        "two steps in a minibatch to normalise their advantages. Raise batch_size and n_steps",
    )
    import_extra("torch", "deep", "The agent 'fast-ppo'")
    from woulda.agents.deep._rollouts import FastPpo

    options = PpoOptions(
        learning_rate=learning_rate,
        n_steps=n_steps,
        batch_size=batch_size,
        n_epochs=n_epochs,
        gamma=default_gamma(briefing) if gamma is None else gamma,
        gae_lambda=gae_lambda,
        clip_range=clip_range,
        clip_range_vf=clip_range_vf,
        normalize_advantage=normalize_advantage,
        ent_coef=ent_coef,
        vf_coef=vf_coef,
        max_grad_norm=max_grad_norm,
        policy_kwargs=policy_kwargs or PolicyOptions(),
        device=device,
    )
    return FastPpo(briefing, rng, n_envs, options)
