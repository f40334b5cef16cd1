"""Where to intervene: parallel bandits and POMIS"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(app_title="Where to intervene: parallel bandits and POMIS")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    import woulda

    return mo, woulda


@app.cell(hide_code=True)
def sizes():
    features, visitors, runs = 24, 150, 200
    return features, runs, visitors


@app.cell(hide_code=True)
def _(features, mo, visitors):
    mo.md(f"""
    # 5. Where to intervene

    You run a web shop whose page has {features} features, each of which is on or off for each visitor. One of them
    raises sales, and you do not know which. You may force one feature for each visitor, on or off, and afterwards
    you see how all the others happened to fall. You have {visitors} visitors, and then you must name the best thing
    to force.

    An ordinary bandit algorithm sees {2 * features + 1} unrelated options, or *arms*, and can try each about
    {visitors // (2 * features + 1)} times.
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["Force each feature in turn", "Force nothing, and watch", "Force the feature that has sold best so far"],
        value=None,
        label="**Predict.** If every feature is on half of the time by itself, which plan teaches you most?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(features, guess, woulda):
    woulda.check_answer(
        guess.value,
        "Force nothing, and watch",
        hint="Nothing confounds the features, so seeing one on is as good as forcing it on. How many arms does one "
        "visit test?",
        why=f"Each visit shows the state of all {features} features, so it is a free trial of {features} arms at once.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Watching has a blind spot: a feature that is never on by itself. The **parallel bandit** algorithm watches for
    half of its time, and spends the rest on the arms that it rarely saw. The slider sets how many features are
    never on unless forced. They are marked in the graph, and the one that matters is among them.

    The score is **simple regret**: how much worse the final answer is than the best one.
    """)


@app.cell(hide_code=True)
def _(features, mo):
    rare = mo.ui.slider(1, features, 1, value=2, label="Features that are never on by themselves", show_value=True)
    rare
    return (rare,)


@app.cell(hide_code=True)
def _(features, mo, rare, runs, visitors, woulda):
    shop = woulda.Problem.load("parallel", n=features, m=rare.value)
    _agents = ["parallel-bandit", "successive-rejects", "thompson"]
    search = woulda.run(shop, _agents, runs=runs, steps=visitors, progress=False)
    _figure = woulda.chart(
        ["parallel bandit (uses the graph)", "successive rejects", "Thompson sampling"],
        {"regret": [search.mean(_agent, "simple_regret") for _agent in _agents]},
        ylabel="simple regret",
        ylim=(0, 0.33),
    )
    _sketch = woulda.Graph(
        directed=[
            (f"{rare.value} rare", "sale"),
            *[(f"{features - rare.value} common", "sale")] * (rare.value < features),
        ]
    )
    mo.vstack([_sketch.draw(highlight=f"{rare.value} rare"), _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    lesson = mo.ui.radio(
        ["The number of arms", "The number of arms that watching does not reveal", "Nothing: the graph always helps"],
        value=None,
        label="**Exercise 1.** Push the slider to each end. What makes the problem hard for the parallel bandit?",
    )
    lesson
    return (lesson,)


@app.cell(hide_code=True)
def _(lesson, woulda):
    woulda.check_answer(
        lesson.value,
        "The number of arms that watching does not reveal",
        hint="The number of arms is the same all along the slider, yet the first bar moves.",
        why="When every feature is rare, watching wastes half of the visitors, and the ordinary algorithms win.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Closer is not always better

    On a hospital ward, `relief` depends on the `dose` of a painkiller. A nurse can set the dose. Or she can switch
    on a `pump`, with which patients dose themselves. The pump works only *through* the dose, so surely setting the
    dose directly is at least as good?

    Not if the patient knows something that the nurse does not. The slider sets how well patients follow their own
    hidden `pain`.
    """)


@app.cell
def _(woulda):
    def ward(sense):
        chosen = f"(pain if bernoulli({sense}) else bernoulli(0.5))" if sense else "bernoulli(0.5)"
        return woulda.SCM(
            noise={"pain": "bernoulli(0.5)"},
            equations={
                "pump": "bernoulli(0.5)",
                "dose": f"{chosen} if pump else 0",
                "relief": "bernoulli(0.2 + 0.5 * (dose == pain) + 0.2 * dose)",
            },
        )

    return (ward,)


@app.cell(hide_code=True)
def _(mo):
    sense = mo.ui.slider(0, 1, 0.1, value=0, label="How well patients follow their pain", show_value=True)
    sense
    return (sense,)


@app.cell(hide_code=True)
def _(mo, sense, ward, woulda):
    patients = ward(sense.value)
    worth_trying = patients.graph.pomis("relief")
    _arms = ["dose=0", "dose=1", "pump=0", "pump=1"]
    _figure = woulda.chart(
        [f"do({_arm})" for _arm in _arms],
        {"relief": [patients.query(f"P(relief=1 | do({_arm}))").value for _arm in _arms]},
        ylabel="chance of relief",
        ylim=(0, 1),
    )
    _sets = " or ".join(sorted(f"`{', '.join(_set)}`" for _set in worth_trying))
    mo.vstack(
        [
            patients.graph.draw(highlight=set().union(*worth_trying)),
            mo.md(f"By the graph alone, the best arm sets {_sets}."),
            _figure,
        ],
        align="center",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Forcing the dose cuts the arc from the hidden pain, and with it the patient's knowledge. As in the greedy
    casino, a confounder can be worth keeping.

    The graph cannot say which arm is best, but it can rule arms out, in two steps:

    1. Never set a variable that has no effect once the others are set. With the dose forced, the pump is idle. What
       is left are the **minimal** sets.
    2. Keep only the sets that are best in *some* model with this graph. These are the **possibly optimal minimal
       intervention sets**, or POMIS. With no hidden confounders there is just one: the parents of the reward.
    """)


@app.cell(hide_code=True)
def _(mo, woulda):
    puzzle = woulda.Graph.parse("A -> B -> C -> Y; C <-> Y")
    choice = mo.ui.multiselect(
        ["A", "B", "C"], value=[], label="**Exercise 2.** The reward is Y. Which variables can be the best one to set?"
    )
    mo.vstack([puzzle, choice])
    return choice, puzzle


@app.cell(hide_code=True)
def _(choice, puzzle, woulda):
    woulda.check_answer(
        choice.value,
        set().union(*puzzle.pomis("Y")),
        hint="Leaving C free can pay, as leaving the dose free did. Does anything hidden make it pay to leave B free?",
        why="Setting B keeps the hidden cause of C and Y at work. Setting A can only mix the results of setting B.",
    )


@app.cell(hide_code=True)
def _(woulda):
    factory = woulda.Problem.load("pomis-3")
    _sets = {
        "minimal": factory.graph.minimal_intervention_sets("Y"),
        "pomis": factory.graph.pomis("Y"),
    }
    arm_counts = {_kind: sum(2 ** len(_set) for _set in _found) for _kind, _found in _sets.items()}
    return arm_counts, factory


@app.cell(hide_code=True)
def _(arm_counts, factory, mo):
    mo.md(f"""
    ## What it is worth

    Here is a larger system. Each of its variables but the reward `Y` can be set to 0, set to 1 or left alone, which
    makes {len(factory.arms)} arms. Of those, {arm_counts["minimal"]} are minimal (`mis`), and {arm_counts["pomis"]}
    are possibly optimal (`pomis`). The same learner plays with each list.
    """)


@app.cell
def _(factory):
    factory.graph


@app.cell
def _(factory, woulda):
    race = woulda.run(
        factory,
        [{"name": "thompson", "arms": arms, "label": f"{arms} arms"} for arms in ["all", "mis", "pomis"]],
        runs=20,
        steps=3000,
        progress=False,
    )
    race.plot()
    return (race,)


@app.cell(hide_code=True)
def _(mo, race):
    mo.md(f"""
    With the possibly optimal arms its regret is {race.mean("pomis arms"):.0f}, against {race.mean("all arms"):.0f}
    with all of them. It learns no faster: it has less to learn.

    ## What to keep

    - With a graph, one round can teach you about many arms.
    - Setting more variables, or closer ones, is not always better when there are hidden causes.
    - The graph rules out arms before the first pull. If the graph is wrong, it can rule out the best one.

    Further reading: Lattimore, Lattimore and Reid (2016), "Causal Bandits: Learning Good Interventions via Causal
    Inference"; Lee and Bareinboim (2018), "Structural Causal Bandits: Where to Intervene?".
    """)


if __name__ == "__main__":
    app.run()
