"""Learning the graph, and why a predictor that leans on effects fails"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="Learning the graph, and why a predictor that leans on effects fails",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo
    import numpy as np

    import woulda

    return mo, np, woulda


@app.cell(hide_code=True)
def sizes():
    plots = 5000
    return (plots,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # 9. Learning the graph

    Every lesson so far began with a graph. A farmer has none. She has a table, with a row for each plot of land:
    its `soil`, `rain` and `fertiliser`, the `crop` that grew there, and the number of `birds` that came to feed on
    it. Can the table alone say what causes what?

    Here is the truth, which the search will not be shown. `normal(0, 1)` is bell-shaped noise, and each number is a
    difference from the usual.
    """)


@app.cell
def _(woulda):
    farm = woulda.SCM(
        name="farm",
        equations={
            "soil": "normal(0, 1)",
            "fertiliser": "-0.7 * soil + normal(0, 1)",
            "rain": "normal(0, 1)",
            "crop": "0.6 * fertiliser + 0.6 * rain + normal(0, 1)",
            "birds": "2 * crop + normal(0, 1)",
        },
    )
    return (farm,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The **PC algorithm** runs lesson 2 backwards. It starts with every pair of variables joined, and then:

    1. It removes an edge if the two are independent, with some others held fixed.
    2. It looks for colliders. If two independent variables both touch a third, and holding that one fixed would
       link them, both arrows point into it.
    3. It directs any edge that would otherwise make a new collider or a cycle.
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["All of them", "All but soil → fertiliser", "All but crop → birds", "None: correlation is not causation"],
        value=None,
        label="**Predict.** With plenty of rows, which arrows will it be able to direct?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(farm, guess, plots, woulda):
    learned = woulda.discover(farm.sample(plots, seed=0))
    woulda.check_answer(
        guess.value,
        "All but soil → fertiliser",
        hint="Find the collider first. Then try turning each other arrow round: does that make a new collider?",
        why="The collider at `crop` directs two arrows, and birds → crop would be another collider. But turning "
        f"soil → fertiliser round changes no independence. From {plots:,} rows it finds `{learned}`.",
    )


@app.cell(hide_code=True)
def _(farm, np, woulda):
    sizes_tried = [25, 100, 200, 400, 800, 1600]
    _farms = [farm.sample(max(sizes_tried), seed=_seed) for _seed in range(8)]
    mistakes = [
        np.mean([woulda.discover(_table.head(_n)).compare(farm.graph)["shd"] for _table in _farms])
        for _n in sizes_tried
    ]
    return mistakes, sizes_tried


@app.cell(hide_code=True)
def _(mo, sizes_tried):
    rows = mo.ui.slider(steps=sizes_tried, value=200, label="Rows in the table", show_value=True)
    rows
    return (rows,)


@app.cell(hide_code=True)
def _(farm, mistakes, mo, rows, sizes_tried, woulda):
    _found = woulda.discover(farm.sample(rows.value, seed=0))
    _figure = woulda.chart(
        sizes_tried,
        {"edges": mistakes},
        mark=rows.value,
        xlabel="rows",
        ylabel="edges wrong or undirected",
        ylim=(0, 4.5),
        title="On average, over several farms",
    )
    mo.vstack([_found, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Few rows lose real edges, since a test that finds nothing is taken as independence. Many rows never settle the
    last edge, which is drawn without an arrowhead. The search also assumes that no common cause is hidden.
    """)


@app.cell(hide_code=True)
def _(mo):
    experiment = mo.ui.radio(
        [
            "Set the fertiliser by a die, and measure the soil",
            "Set the rain by a die, and measure the crop",
            "Scare off the birds",
        ],
        value=None,
        label="**Exercise 1.** Which experiment would direct the last edge?",
    )
    experiment
    return (experiment,)


@app.cell(hide_code=True)
def _(experiment, farm, woulda):
    _soils = [farm.query(f"E[soil | {_given}]").value for _given in ("fertiliser=2", "do(fertiliser=2)")]
    woulda.check_answer(
        experiment.value,
        "Set the fertiliser by a die, and measure the soil",
        hint="Setting a variable moves its effects and never its causes. Set one end of the edge.",
        why=f"Plots *seen* with 2 units of fertiliser have a mean soil of {_soils[0]:.2f}. Plots *given* as much have "
        f"{_soils[1]:z.2f}, like any other. So the arrow points to the fertiliser.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Why bother, if you only want to predict?

    The farmer wants to forecast each plot's crop before the harvest. She fits three regressions: on the crop's
    causes, on its effect, and on everything.
    """)


@app.cell
def _(farm, np, plots):
    inputs = {
        "causes": ["fertiliser", "rain"],
        "birds": ["birds"],
        "everything": ["soil", "fertiliser", "rain", "birds"],
    }
    last_year = farm.sample(plots, seed=1)
    slopes = {
        name: np.linalg.lstsq(last_year[used].to_numpy(), last_year["crop"].to_numpy())[0]
        for name, used in inputs.items()
    }

    def errors(world):
        """Each forecast's typical error, on new plots."""
        new = world.sample(plots, seed=2)
        misses = [new[used].to_numpy() @ slopes[name] - new["crop"].to_numpy() for name, used in inputs.items()]
        return [np.sqrt(np.mean(miss**2)) for miss in misses]

    return errors, inputs


@app.cell(hide_code=True)
def _(errors, farm):
    usual = errors(farm)
    return (usual,)


@app.cell(hide_code=True)
def _(mo, usual):
    mo.md(f"""
    On new plots, the forecast from the causes is typically off by {usual[0]:.2f}, and the one from everything by
    only {usual[2]:.2f}. Birds are excellent judges of a crop. Any test on held-out data would tell her to use them.

    Then she buys scarecrows.
    """)


@app.cell(hide_code=True)
def _(inputs, mo):
    survivor = mo.ui.radio(
        list(inputs), value=None, label="**Predict.** The birds no longer follow the crop. Which forecast is best now?"
    )
    survivor
    return (survivor,)


@app.cell(hide_code=True)
def _(errors, farm, inputs, np, survivor, woulda):
    _after = errors(farm.do(birds=0))
    woulda.check_answer(
        survivor.value,
        list(inputs)[np.argmin(_after)],
        hint="A scarecrow replaces the equation for `birds`. Which forecast never relied on that equation?",
        why=f"Its error is still {_after[0]:.2f}, while that of the forecast from everything has grown to "
        f"{_after[2]:.2f}.",
    )


@app.cell(hide_code=True)
def _(mo):
    scared = mo.ui.slider(0, 1, 0.1, value=1, label="Share of birds scared off", show_value=True)
    extra = mo.ui.slider(0, 3, 0.5, value=0, label="Extra fertiliser on every plot", show_value=True)
    mo.vstack([scared, extra])
    return extra, scared


@app.cell(hide_code=True)
def _(errors, extra, farm, inputs, mo, scared, usual, woulda):
    changed = farm.do(
        birds=f"(1 - {scared.value}) * (2 * crop + normal(0, 1))" if scared.value < 1 else 0,
        fertiliser=f"{extra.value} - 0.7 * soil + normal(0, 1)",
    )
    _figure = woulda.chart(
        [f"from {_name}" for _name in inputs],
        {"last year's farm": usual, "the changed farm": errors(changed)},
        ylabel="typical error of the forecast",
        ylim=(0, 2.5),
    )
    _touched = ["birds"] * (scared.value > 0) + ["fertiliser"] * (extra.value > 0)
    mo.vstack([changed.graph.draw(highlight=_touched), _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Whatever you do to the birds or to the fertiliser, the forecast from the causes keeps its error. It has learned
    the crop's own equation, and an intervention elsewhere leaves that equation alone. This **invariance** is what a
    graph buys a forecaster. It matters most to an agent, whose whole job is to intervene.
    """)


@app.cell(hide_code=True)
def _(mo):
    breaks = mo.ui.radio(
        ["Irrigation that doubles the rain", "A new seed that responds less to fertiliser", "Nets against the birds"],
        value=None,
        label="**Exercise 2.** Which change would spoil even the forecast from the causes?",
    )
    breaks
    return (breaks,)


@app.cell(hide_code=True)
def _(breaks, errors, farm, np, usual, woulda):
    _worlds = [
        farm.do(rain="2 * normal(0, 1)"),
        farm.do(crop="0.1 * fertiliser + 0.6 * rain + normal(0, 1)"),
        farm.do(birds=0),
    ]
    _errors = [errors(_world)[0] for _world in _worlds]
    woulda.check_answer(
        breaks.value,
        list(breaks.options)[np.argmax(_errors)],
        hint="Each change replaces one equation. Which equation did the forecast learn?",
        why=f"It changes the crop's own equation, and the error grows from {usual[0]:.2f} to {max(_errors):.2f}.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - Independences in a table reveal much of a graph, but seldom all of it. Experiments settle the rest.
    - Effects can be the best predictors, until someone intervenes. Causes keep working unless the target's own
      equation changes.
    - To decide is to intervene. That is why an agent needs more than a good fit.

    Further reading: Spirtes, Glymour and Scheines (2000), *Causation, Prediction, and Search*; Peters, Janzing and
    Schölkopf (2017), *Elements of Causal Inference*, chapter 7.
    """)


if __name__ == "__main__":
    app.run()
