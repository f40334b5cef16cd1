"""The greedy casino: why a randomised trial is not the best one can do"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="The greedy casino: why a randomised trial is not the best one can do",
)


@app.cell(hide_code=True)
def _():
    import html
    from collections import defaultdict

    import marimo as mo
    import numpy as np

    import woulda

    return defaultdict, html, mo, np, woulda


@app.cell(hide_code=True)
def sizes():
    runs, steps, evening = 100, 1000, 30
    return evening, runs, steps


@app.cell(hide_code=True)
def _(mo, runs):
    mo.md(f"""
    # 4. The greedy casino

    Two slot machines, and you do not know which pays more. Every pull teaches you something, and every pull of the
    worse one costs you. This is a **bandit** problem, and the total that you lose against the best play is your
    **regret**.

    A classic answer is Thompson sampling: keep a belief about each machine, draw one guess from each belief, and
    play the better guess. Here it is at an honest casino, averaged over {runs} gamblers. A curve that flattens has
    learned.
    """)


@app.cell(hide_code=True)
def _(mo):
    payout = mo.ui.slider(
        0.35, 0.7, 0.05, value=0.45, label="Chance that machine 1 pays (machine 0: 0.3)", show_value=True
    )
    payout
    return (payout,)


@app.cell
def _(payout, runs, steps, woulda):
    honest = woulda.Problem(
        woulda.SCM(
            name="honest casino", equations={"X": "bernoulli(0.5)", "Y": f"bernoulli({payout.value} if X else 0.3)"}
        ),
        action="X",
        reward="Y",
    )
    woulda.run(honest, ["thompson", "random"], runs=runs, steps=steps, progress=False).plot()


@app.cell(hide_code=True)
def _(evening, mo):
    mo.md(f"""
    ## An evening out

    Across the street is another casino. Before each pull you feel drawn to one of its machines. Try your luck for
    {evening} pulls: each `0` or `1` that you type is one pull.
    """)


@app.cell(hide_code=True)
def _(mo):
    pulls = mo.ui.text(value="", debounce=False, full_width=True, label="Your pulls:")
    pulls
    return (pulls,)


@app.cell(hide_code=True)
def _(evening, mo, pulls, woulda):
    _typed = [_key for _key in pulls.value if _key in "01"][:evening]
    game = woulda.play("greedy-casino", evening, seed=0, choices=_typed)
    _story = " ".join("●" if _move.reward else "○" for _move in game.moves)
    _next = "The evening is over." if game.over else f"**Your gut says {game.gut}.**"
    mo.md(f"{_next} You have won {game.score:.0f} of {len(_typed)} pulls.\n\n{_story}")
    return (game,)


@app.cell(hide_code=True)
def _(woulda):
    casino = woulda.Problem.load("greedy-casino")
    best = casino.optimum
    return best, casino


@app.cell(hide_code=True)
def _(best, mo):
    mo.md(f"""
    The gamblers here win only {best.observational:.0%} of their pulls, on either machine, and the law demands
    {best.interventional:.0%}. So the state sends an inspector. She does it properly, with a randomised trial: she
    tosses a coin to tell each gambler which machine to play. Both machines pay {best.interventional:.0%}, and the
    casino keeps its licence.
    """)


@app.cell(hide_code=True)
def _(best, mo):
    guess = mo.ui.radio(
        [
            "No: both machines pay the same",
            "Yes, by finding the better machine",
            "Yes, by going against the gut feeling",
        ],
        value=None,
        label=f"**Predict.** Can any gambler win more than {best.interventional:.0%} in the long run?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(best, guess, woulda):
    woulda.check_answer(
        guess.value,
        "Yes, by going against the gut feeling",
        hint=f"Half of the inspector's gamblers were sent where they wanted to go, and won {best.observational:.0%}. "
        "What must the other half have won?",
        why=f"They win {best.counterfactual:.0%}. The trial is an average of those who obeyed their gut and those "
        "who did not.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## How the trick works

    Which machine attracts a gambler depends on whether he is drunk, and on whether the lights are blinking. (`^` is
    1 if exactly one of its sides is.) The casino senses both, and quietly lowers the payout of the machine that he
    is about to choose.
    """)


@app.cell
def _(casino):
    casino


@app.cell(hide_code=True)
def _(game, html, mo):
    _report = f'<pre style="font-size:12px;overflow:auto">{html.escape(game.report())}</pre>'
    mo.Html(f"<details><summary>Your own evening, with the hidden causes revealed</summary>{_report}</details>")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Here is the ladder of lessons 1 and 3, for each machine.
    """)


@app.cell
def _(casino, woulda):
    woulda.plot_ladder(casino)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    On the first two rungs the machines look alike. The third asks: *among those who were about to play machine 0,
    what would machine 1 have paid?* A gambler can neither count his drinks nor notice the lights. But he knows his
    own **intent**, and it tells him what the casino knows. The inspector's coin threw that away.

    A learner can use this. It needs no model: it just keeps separate beliefs for each gut feeling. The slider sets
    how often the gut follows the hidden causes, and is not a mere whim.
    """)


@app.cell(hide_code=True)
def _(mo):
    strength = mo.ui.slider(0, 1, 0.1, value=1, label="Strength of the confounding", show_value=True)
    strength
    return (strength,)


@app.cell(hide_code=True)
def _(casino, mo, runs, steps, strength, woulda):
    _gut = (
        f"drunk ^ blinking if bernoulli({strength.value}) else bernoulli(0.5)" if strength.value else "bernoulli(0.5)"
    )
    rigged = woulda.Problem(casino.scm.do(X=_gut), action="X", reward="Y")
    race = woulda.run(
        rigged,
        ["thompson", {"name": "thompson", "intent": True, "label": "thompson with intent"}],
        runs=runs,
        steps=steps,
        progress=False,
    )
    _optima = (
        f"Obeying the gut pays {rigged.optimum.observational:.3f}, the best machine "
        f"{rigged.optimum.interventional:.3f}, "
        f"and the best use of the gut {rigged.optimum.counterfactual:.3f}."
    )
    mo.vstack([rigged.graph, race.plot(), mo.md(_optima)], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    While there is any confounding, plain Thompson sampling never flattens. It learns the inspector's answer
    perfectly, and that answer is not the best.

    ## Exercise 1: write a casino

    Open one of your own. Half of its gamblers are tired. The tired are drawn to machine 1, and the others to
    machine 0. The machine that a gambler is drawn to pays with chance `stingy`, and the other with chance
    `generous`. The cell below is an honest casino so far: change its two equations, and run it.
    """)


@app.cell
def _(woulda):
    my_model = woulda.SCM(
        constants={"stingy": 0.2, "generous": 0.6},
        noise={"tired": "bernoulli(0.5)"},
        equations={
            "X": "bernoulli(0.5)",  # the machine that the gambler is drawn to
            "Y": "bernoulli(generous)",  # whether the machine X pays
        },
    )
    my_casino = woulda.Problem(my_model, action="X", reward="Y")
    return my_casino, my_model


@app.cell(hide_code=True)
def _(my_casino, my_model, np, woulda):
    _found, _low, _high = my_casino.optimum, my_model.constants["stingy"], my_model.constants["generous"]
    _values = [_found.observational, _found.interventional, _found.counterfactual]
    _summary = "Your casino pays {:.2f} on intent, {:.2f} in a trial and {:.2f} at best.".format(*_values)
    casino_feedback = woulda.check_answer(
        _low < _high and bool(np.allclose(_values, [_low, (_low + _high) / 2, _high])),
        True,
        hint=f"{_summary} Both equations must read `tired`. A choice is written `a if condition else b`.",
        why="With `X = tired` and `Y = bernoulli(stingy if X == tired else generous)`, the trial sees only the "
        "average.",
    )
    casino_feedback


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Exercise 2: write an agent

    An agent is a class with two methods: `act` chooses, and `update` learns. This one plays whichever machine has
    paid best, and now and then tries the other. It is told its intent, but ignores it. Make it beat the inspector
    in the greedy casino.
    """)


@app.cell
def _(defaultdict, np):
    class MyAgent:
        def __init__(self, briefing, rng):
            self.rng = rng
            self.notebooks = defaultdict(lambda: {"pulls": np.ones(2), "wins": np.ones(2)})

        def notebook(self, intent):
            return self.notebooks["one for all occasions"]

        def act(self, obs, intent):
            if self.rng.random() < 0.1:
                return self.rng.integers(2)
            notes = self.notebook(intent)
            return np.argmax(notes["wins"] / notes["pulls"])

        def update(self, step):
            notes = self.notebook(step.intent)
            notes["pulls"][step.action] += 1
            notes["wins"][step.action] += step.reward

    return (MyAgent,)


@app.cell(hide_code=True)
def _(MyAgent, best, casino, mo, steps, woulda):
    mine = woulda.run(casino, [MyAgent, "thompson"], runs=10, steps=steps, progress=False)
    _won = mine.mean("MyAgent", "reward")
    agent_feedback = woulda.check_answer(
        _won > (best.interventional + best.counterfactual) / 2,
        True,
        hint=f"It wins {_won:.0%} of its pulls, and {best.counterfactual:.0%} is possible. Should a pull that "
        "obeyed the "
        "gut go in the same notebook as one that did not?",
        why="One notebook for each gut feeling is enough: `return self.notebooks[intent]`.",
    )
    mo.vstack([agent_feedback, mine.plot()])


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - There are three optima: obeying the gut, the best action in a trial, and the best answer to each gut feeling.
    - A randomised trial removes confounding. It also removes what the confounded choice knew.
    - An intent is evidence about hidden causes. Note it, and *then* experiment.

    To play in a terminal, run `woulda play greedier-casino`. The casino is from Bareinboim, Forney and Pearl
    (2015), "Bandits with Unobserved Confounders: A Causal Approach".
    """)


if __name__ == "__main__":
    app.run()
