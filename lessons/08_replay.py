"""Replay: learning from what would have happened, and CF-GPS"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="Replay: learning from what would have happened, and CF-GPS",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    import woulda

    return mo, woulda


@app.cell(hide_code=True)
def sizes():
    weeks, runs = 500, 6
    return runs, weeks


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # 8. Woulda, coulda, shoulda

    Each morning a baker decides how many trays of bread to bake. A tray costs her money, and earns more if it
    sells. Some weeks the town is full of visitors, and she cannot tell in advance. On Sunday night she looks at her
    books and wonders: *what if I had baked more?*

    Here is her world. `prev(busy)` is yesterday's value, so a busy week stays busy. She sees what she `sold`, but
    never how many `customers` she turned away.
    """)


@app.cell
def _(weeks, woulda):
    def bakery(busy_weeks):
        model = woulda.SCM(
            name="bakery",
            initial={"busy": f"bernoulli({busy_weeks})"},
            equations={
                "busy": "prev(busy)",
                "keen": "0.8 if busy else 0.2",
                "customers": "1 + bernoulli(keen) + bernoulli(keen) + bernoulli(keen)",
                "trays": "2 + bernoulli(0.5)",  # her habit
                "sold": "min(trays, customers)",
                "profit": "5 * sold - 3 * trays",
            },
            values={"trays": [1, 2, 3, 4]},
            hidden=["busy", "keen", "customers"],
        )
        return woulda.Problem(model, action="trays", reward="profit", feedback=["sold"], horizon=7)

    town = bakery(busy_weeks=0.8)
    books = woulda.collect(town, "natural", weeks, seed=0)
    return bakery, books, town


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## One week, again

    **Replay** is lesson 3 applied to a whole episode. *Abduction:* draw a week's luck that fits what the books
    show. *Action:* change the policy. *Prediction:* play the week again on that same luck. The books do not show
    everything, so we do this many times.
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["A day when she sold out", "A day when bread was left over"],
        value=None,
        label="**Predict.** After which kind of day can she say *exactly* what one more tray would have earned?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(guess, woulda):
    woulda.check_answer(
        guess.value,
        "A day when bread was left over",
        hint="On which day do the books show how many customers came?",
        why="She has then counted every customer, and another tray would have gone stale. Selling out gives only a "
        "lower limit.",
    )


@app.cell(hide_code=True)
def _(mo):
    week = mo.ui.slider(0, 9, 1, value=0, label="Week", show_value=True)
    trays = mo.ui.slider(1, 4, 1, value=4, label="What if she had baked this many trays a day?", show_value=True)
    mo.vstack([week, trays])
    return trays, week


@app.cell(hide_code=True)
def _(books, mo, town, trays, week, woulda):
    again = woulda.replay(town, books, f"always:{trays.value}", episode=week.value, draws=500, seed=0)
    _steps, _summary = again.steps(), again.table().row(0, named=True)
    _fact, _dreams = _steps.filter(_steps["draw"].is_null()), _steps.drop_nulls("draw")
    _figure = woulda.chart(
        ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
        {
            "baked": _fact["trays"],
            "sold": _fact["sold"],
            "would have sold, on average": _dreams.group_by("t").mean().sort("t")["sold"],
        },
        ylabel="trays",
        ylim=(0, 4.2),
    )
    _said = (
        f"She made **{_summary['factual']:.0f}**. She would have made **{_summary['counterfactual']:.1f}** on average, "
        f"and done better in {_summary['better']:.0%} of the replays."
    )
    mo.vstack([_figure, mo.md(_said)], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## When the model is wrong

    Why replay real weeks, when a model can make up as many as we like? Because models are wrong. The baker's
    consultant has the equations right, but has the wrong idea of how many weeks are busy. There are two ways for
    him to judge a policy:

    - **Model-based evaluation** invents weeks from his beliefs.
    - **Counterfactual evaluation** replays her real weeks. His beliefs only fill in what the books leave open.
    """)


@app.cell(hide_code=True)
def _(mo):
    belief = mo.ui.slider(
        0, 0.95, 0.05, value=0.1, label="Share of weeks that the consultant believes are busy", show_value=True
    )
    belief
    return (belief,)


@app.cell(hide_code=True)
def _(bakery, belief, books, mo, town, woulda):
    _model, _amounts = bakery(round(belief.value, 2)), [1, 2, 3, 4]
    estimates = {
        "the truth": [town.value(town.arms.index(trays=_n)) for _n in _amounts],
        "model-based": [_model.value(_model.arms.index(trays=_n)) for _n in _amounts],
        "counterfactual": [woulda.replay(_model, books, f"always:{_n}", seed=0).value for _n in _amounts],
    }
    _advice = ", ".join(f"{_name}: **{_amounts[_row.index(max(_row))]}**" for _name, _row in estimates.items())
    _figure = woulda.chart([f"{_n} a day" for _n in _amounts], estimates, ylabel="profit in a week", ylim=(-32, 36))
    _graph = woulda.Graph.parse(
        "customers -> sold -> profit; trays -> sold; trays -> profit" + "; busy -> customers" * (belief.value > 0)
    )
    mo.vstack([_graph, _figure, mo.md(f"The best number of trays, by {_advice}.")], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Replay even judges a policy that she never tried: no day in her books has four trays. Weighting, from lesson 6,
    could say nothing of it.
    """)


@app.cell(hide_code=True)
def _(mo):
    limit = mo.ui.radio(
        [
            "Believing that few weeks are busy",
            "Believing that most weeks are busy",
            "Believing that no week is ever busy",
        ],
        value=None,
        label="**Exercise 1.** Which mistake can the books *not* correct?",
    )
    limit
    return (limit,)


@app.cell(hide_code=True)
def _(bakery, books, limit, town, woulda):
    _dogma, _doubt = (woulda.replay(bakery(_share), books, "always:4", seed=0).value for _share in (0, 0.05))
    woulda.check_answer(
        limit.value,
        "Believing that no week is ever busy",
        hint="Abduction is Bayes' rule. What does evidence do to a belief of exactly zero?",
        why=f"He would put every sell-out down to chance. He then values four trays at {_dogma:.0f}, where a small "
        "doubt "
        f"gives {_doubt:.0f}, and the truth is {town.value(town.arms.index(trays=4)):.0f}. Replay also needs the "
        "right equations.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## From judging to learning

    If replay can judge a policy, it can improve one. **Counterfactually-guided policy search** (CF-GPS) repeats
    three steps:

    1. Play a few real weeks.
    2. Replay each of them several times, with different choices on the same luck.
    3. Shift the policy towards the choices that would have paid best.

    Its rival, model-based policy search (`mb-ps`), is the very same algorithm on invented weeks. Both are handed
    the same wrong model.
    """)


@app.cell
def _(bakery, runs, town, woulda):
    race = woulda.run(town, ["cf-gps", "mb-ps"], model=bakery(busy_weeks=0.1), runs=runs, steps=1400, progress=False)
    race.plot("episode_return")
    return (race,)


@app.cell(hide_code=True)
def _(mo, race, town):
    mo.md(f"""
    In the real town, the policy that CF-GPS ends with makes **{race.mean("cf-gps", "final_return"):.1f}** a week,
    and its rival's makes **{race.mean("mb-ps", "final_return"):.1f}**. The best fixed number of trays makes
    {max(town.value(_arm) for _arm in range(len(town.arms))):.1f}.
    """)


@app.cell(hide_code=True)
def _(mo):
    perfect = mo.ui.radio(
        ["CF-GPS's", "Neither's: on average they are the same", "The rival's"],
        value=None,
        label="**Exercise 2.** If the model were exactly right, whose practice weeks would be more like real ones?",
    )
    perfect
    return (perfect,)


@app.cell(hide_code=True)
def _(books, perfect, town, woulda):
    _replayed, _invented = (woulda.replay(town, books, "always:3", observations=_n, seed=0) for _n in (None, 0))
    woulda.check_answer(
        perfect.value,
        "Neither's: on average they are the same",
        hint="Set the consultant's slider to the town's real share of busy weeks, and compare the bars.",
        why=f"Drawing a real week and then the luck behind it is just one way of drawing luck. Three trays a day make "
        f"{_replayed.value:.1f} ± {2 * _replayed.stderr:.1f} on replayed weeks, and {_invented.value:.1f} ± "
        f"{2 * _invented.stderr:.1f} on invented ones. Replay earns its keep when the model is wrong.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - Replay infers the luck behind a real episode, and plays other actions on it.
    - It takes the luck from the world and only the mechanism from the model, so a wrong idea of the luck does much
      less harm.
    - It does not survive a wrong mechanism, or a model that rules out what really happens.

    Further reading: Buesing et al. (2018), "Woulda, Coulda, Shoulda: Counterfactually-Guided Policy Search".
    """)


if __name__ == "__main__":
    app.run()
