"""A confounded MDP: the windy grid, and a PPO agent that is fooled"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="A confounded MDP: the windy grid, and a PPO agent that is fooled",
)


@app.cell(hide_code=True)
def _():
    import importlib.util

    import marimo as mo
    import numpy as np

    import woulda

    return importlib, mo, np, woulda


@app.cell(hide_code=True)
def sizes():
    walks, training_steps = 500, 5000
    return training_steps, walks


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # 7. The windy grid

    A robot must cross a foundry, from the top left corner to the green door. Each step costs a little, and the
    orange lava costs a lot. What it does now decides where it stands next, so this is no longer a bandit but a
    **Markov decision process**, or MDP. The score of a walk is its **return**, the sum of its rewards.

    A gusty wind blows to the south. It carries the robot one cell further after its move, and cancels a move to the
    north. The robot cannot feel it.
    """)


@app.cell
def _(woulda):
    def foundry(wind):
        return woulda.Problem.load("windy-grid", map="S..G\n.LL.\n....", winds=[0, wind, 0, 0, 1 - wind], lava=3.0)

    return (foundry,)


@app.cell(hide_code=True)
def _(foundry, np):
    routes = {  # the move in each cell, counted row by row; east in any other
        "over the top": {7: "north", 11: "north"},
        "round the bottom": {0: "south", 4: "south", 7: "north", 11: "north"},
    }

    def numbered(route, world):
        """A route as an array of actions. Each model numbers the cells and moves that it knows in its own way."""
        cells = world.observations.values["prev(cell)"]
        return np.array([world.arms.index(move=route.get(cell, "east")) for cell in cells])

    def following(route, world):
        """A route as a policy."""
        actions = numbered(route, world)
        return lambda obs, intent, t: actions[obs]

    winds = np.linspace(0, 0.8, 9)
    _worlds = [foundry(float(_wind)) for _wind in winds]
    route_values = {
        _name: [_world.value(numbered(_route, _world)) for _world in _worlds] for _name, _route in routes.items()
    }
    return following, numbered, route_values, routes, winds


@app.cell(hide_code=True)
def _(mo):
    wind = mo.ui.slider(0, 0.8, 0.1, value=0, label="Chance of a gust at each step", show_value=True)
    wind
    return (wind,)


@app.cell(hide_code=True)
def _(
    following,
    foundry,
    mo,
    numbered,
    route_values,
    routes,
    wind,
    winds,
    woulda,
):
    _world = foundry(round(wind.value, 2))
    _best = max(routes, key=lambda _name: _world.value(numbered(routes[_name], _world)))
    _film = woulda.animate(_world, following(routes[_best], _world), seed=0, steps=30)
    _figure = woulda.chart(
        winds,
        route_values,
        mark=wind.value,
        xlabel="chance of a gust",
        ylabel="expected return",
    )
    mo.vstack([mo.md(f"The better route is **{_best}**."), _film, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    So far this is an ordinary MDP. The wind is hidden, but it is only noise: it affects where the robot lands, and
    not what the robot chooses.

    ## A log of careful workers

    Robots are dear and lava is hot, so nobody wants to learn by trial and error. Luckily the foundry has a log of
    its workers, who wander all over the floor. Workers feel the wind on their faces, and never make a move that it
    would turn into a fall. The log has their cells and their moves. It does not have the wind.
    """)


@app.cell
def _(foundry, walks, woulda):
    real = foundry(wind=0.6)
    log = woulda.collect(real.with_parameters(time_limit=40), "natural", walks, seed=0, record=["cell"])
    return log, real


@app.cell(hide_code=True)
def _(mo, real, woulda):
    mo.hstack(
        [
            woulda.animate(real, "natural", seed=3, steps=25),
            real.graph.project(["prev(cell)", "move", "cell", "reward"]),
        ],
        align="center",
        wrap=True,
    )


@app.cell(hide_code=True)
def _(log):
    falls = int((log.table["reward"] < -1).sum())
    _east = log.table["move"] == "east"
    east_on_top = int((_east & (log.table["prev(cell)"] < 2)).sum())
    return east_on_top, falls


@app.cell(hide_code=True)
def _(east_on_top, falls, log, mo):
    mo.md(f"""
    The dashed arc is the wind: it now sways both the move and where the move ends. The MDP is **confounded**.

    In {len(log):,} logged steps, workers moved east above the lava {east_on_top:,} times. The number of falls in
    the whole log is {falls}.

    We do what is often done. We learn a simulator from the log, and train a deep reinforcement learner, PPO, in the
    simulator. (The fit will warn of a few moves that no worker ever made, such as straight into the lava. Those are
    not the trouble here.)
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["It crosses safely, as the workers did", "It takes the long way round", "It walks into the lava"],
        value=None,
        label="**Predict.** The trained robot is put on the real floor. What does it usually do?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(importlib, mo):
    has_ppo = importlib.util.find_spec("stable_baselines3") is not None
    learner = {"name": "ppo", "learning_rate": 0.002, "ent_coef": 0.05} if has_ppo else "q-learning"
    mo.md(
        "" if has_ppo else "*PPO needs woulda's `deep` extra, which is not installed, so Q-learning takes its place.*"
    )
    return (learner,)


@app.cell
def _(learner, log, training_steps, woulda):
    arrows = "prev(cell) -> cell; move -> cell; cell -> reward; cell -> terminated"
    simulator = woulda.fit(log, arrows, kind="tables")
    robot = woulda.train(simulator, learner, steps=training_steps)
    return arrows, robot, simulator


@app.cell(hide_code=True)
def _(following, guess, np, numbered, real, robot, simulator, woulda):
    _known = simulator.observations.values["prev(cell)"]
    _chosen = robot.recommend(np.arange(len(_known)), None, np.zeros(len(_known), int))
    learned = {_cell: simulator.arms[_arm]["move"] for _cell, _arm in zip(_known, _chosen, strict=True)}
    promised, delivered = simulator.value(_chosen), real.value(numbered(learned, real))
    fall_rate = woulda.collect(real, following(learned, real), 2000, seed=0).table["reward"].lt(-1).sum() / 2000
    woulda.check_answer(
        guess.value,
        "It walks into the lava" if fall_rate > 0.5 else "It crosses safely, as the workers did",
        hint="Workers went east along the top only when it was calm. Does the robot know when it is calm?",
        why=f"It falls in {fall_rate:.0%} of its walks. In the log, going east was a *sign* of calm. For the robot "
        "it is not.",
    )
    return delivered, learned, promised


@app.cell(hide_code=True)
def _(mo):
    luck = mo.ui.slider(0, 9, 1, value=0, label="Watch another walk", show_value=True)
    luck
    return (luck,)


@app.cell(hide_code=True)
def _(following, learned, luck, real, woulda):
    woulda.animate(real, following(learned, real), seed=luck.value, steps=30)


@app.cell(hide_code=True)
def _(delivered, mo, promised, real):
    mo.md(f"""
    The simulator promised a return of **{promised:.2f}**, and the real floor delivers **{delivered:.2f}**. The best
    that a robot can do there is {real.optimum.interventional:.2f}.
    """)


@app.cell(hide_code=True)
def _(mo):
    blame = mo.ui.radio(
        ["Train for longer", "Log more workers", "Log moves that were chosen by a die"],
        value=None,
        label="**Exercise 1.** What would mend it?",
    )
    blame
    return (blame,)


@app.cell(hide_code=True)
def _(blame, simulator, woulda):
    woulda.check_answer(
        blame.value,
        "Log moves that were chosen by a die",
        hint=f"The best possible return in the simulator is {simulator.optimum.interventional:.2f}, so the learner "
        "has done "
        "its job. And would a million more workers ever fall?",
        why="The simulator learned P(cell | move), and the robot needs P(cell | do(move)). A die cannot feel the wind.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Turn the confounding down

    The slider sets how often workers heed the wind. At their other steps they move at random, as a die would, and
    sometimes they fall. Each position collects a new log, learns a new simulator, and asks it about the two routes.
    """)


@app.cell(hide_code=True)
def _(mo):
    care = mo.ui.slider(0, 1, 0.1, value=1, label="How often workers heed the wind", show_value=True)
    care
    return (care,)


@app.cell(hide_code=True)
def _(arrows, care, mo, numbered, real, routes, walks, woulda):
    _workers = real.with_parameters(strength=float(care.value), time_limit=40)
    _fitted = woulda.fit(woulda.collect(_workers, "natural", 4 * walks, seed=0, record=["cell"]), arrows, kind="tables")
    believed = [_fitted.value(numbered(_route, _fitted)) for _route in routes.values()]
    _figure = woulda.chart(
        list(routes),
        {
            "the simulator's promise": believed,
            "the truth": [real.value(numbered(_route, real)) for _route in routes.values()],
        },
        ylabel="expected return",
        ylim=(-3.4, 0),
    )
    _graph = woulda.Graph.parse(
        "prev(cell) -> cell; move -> cell" + "; prev(cell) -> move; move <-> cell" * (care.value > 0)
    )
    mo.vstack([_graph, _figure], align="center")


@app.cell(hide_code=True)
def _(mo, real):
    gusts = real.scm.constants["winds"][1]
    chance = mo.ui.text(
        value="",
        label=f"**Exercise 2.** A gust comes with chance {gusts:g}. Going only east, what is the chance of reaching "
        "the door?",
    )
    chance
    return chance, gusts


@app.cell(hide_code=True)
def _(chance, gusts, woulda):
    woulda.check_answer(
        chance.value,
        (1 - gusts) ** 2,
        hint="The route passes above two cells of lava. It must be calm on both of the steps that lead onto them.",
        why=f"That is {1 - gusts:.1f} × {1 - gusts:.1f}. By the workers' log, it was certain.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - Hidden noise leaves an MDP ordinary. It becomes confounded when whoever made the log could sense that noise.
    - A model learned from such a log copies the expert's luck without the expert's senses. The better the expert,
      the worse the lie.
    - A stronger learner does not help, since the flaw is in what it learns from. Experiments help, and so do bounds
      like those of lesson 6.

    Walk the floor yourself with `woulda play windy-grid`. The grid follows Li, Zhang and Bareinboim (2025),
    "Automatic Reward Shaping from Confounded Offline Data".
    """)


if __name__ == "__main__":
    app.run()
