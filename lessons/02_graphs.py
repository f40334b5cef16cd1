"""Graphs: d-separation, colliders, the back door and the front door"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="Graphs: d-separation, colliders, the back door and the front door",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    import woulda

    return mo, woulda


@app.cell(hide_code=True)
def sizes():
    rows = 20_000
    return (rows,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # 2. Reading a graph

    A film critic has noticed something. The best-looking stars are so often the worst actors that she suspects good
    looks of making people lazy.

    In our model of her world, that is plainly false. Talent and looks are two separate coin tosses, and the studios
    are glad to hire anyone who has either.
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["less often talented", "talented just as often", "more often talented"],
        value=None,
        label="**Predict.** Among those who were hired, the good-looking are...",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(guess, woulda):
    woulda.check_answer(
        guess.value,
        "less often talented",
        hint="You meet a plain-looking star. How did he get the job?",
        why="A plain star must have been hired for something. A good-looking one needs no further explanation.",
    )


@app.cell(hide_code=True)
def _(mo):
    picky = mo.ui.slider(
        0, 0.95, 0.05, value=0.9, label="Chance that someone with neither is turned away", show_value=True
    )
    picky
    return (picky,)


@app.cell(hide_code=True)
def _(mo, picky, woulda):
    films = woulda.SCM(
        equations={
            "talent": "bernoulli(0.3)",
            "looks": "bernoulli(0.3)",
            "hired": f"talent or looks or bernoulli(1 - {picky.value})" if picky.value else "1",
        }
    )
    _figure = woulda.chart(
        ["everyone", "those who were hired"],
        {
            _label: [films.query(f"P(talent=1 | looks={_x}{_among})").value for _among in ("", ", hired=1")]
            for _x, _label in enumerate(["plain", "good-looking"])
        },
        ylabel="share with talent",
        ylim=(0, 1),
    )
    mo.vstack([films.graph.draw(highlight="hired"), _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    `hired` is a **collider**: two arrows meet there, head to head. In lesson 1, holding a variable fixed removed a
    false link. Here it creates one. So "adjust for everything" is bad advice, and we need a rule.

    ## The rule

    Think of association as flowing along the paths of a graph, with or against the arrows. Each variable on the way
    is a valve:

    | The path passes through M as | Left alone | With M held fixed |
    |---|---|---|
    | a chain, `A → M → B` | open | **shut** |
    | a fork, `A ← M → B` | open | **shut** |
    | a collider, `A → M ← B` | **shut** | open |

    Holding an *effect* of a collider fixed opens it too. If every path between two variables is shut somewhere,
    they are **d-separated**, and they are independent whatever the equations are.
    """)


@app.cell
def _(woulda):
    garden = woulda.Graph.parse("season -> rain -> wet; season -> sprinkler -> wet; wet -> slippery")
    return (garden,)


@app.cell(hide_code=True)
def _(mo):
    held = mo.ui.multiselect(["season", "wet", "slippery"], value=[], label="Hold these fixed:")
    held
    return (held,)


@app.cell(hide_code=True)
def _(garden, held, mo):
    _apart = garden.d_separated("rain", "sprinkler", given=held.value)
    _verdict = "**d-separated**: every path is shut" if _apart else "**connected**: a path is open"
    mo.vstack([garden.draw(highlight=held.value), mo.md(f"`rain` and `sprinkler` are {_verdict}.")], align="center")


@app.cell(hide_code=True)
def _(mo):
    slip = mo.ui.radio(
        ["Yes", "No"],
        value=None,
        label="**Exercise 1.** You know the season, and that it is slippery. Does the sprinkler tell you about rain?",
    )
    slip
    return (slip,)


@app.cell(hide_code=True)
def _(garden, slip, woulda):
    woulda.check_answer(
        slip.value,
        "No" if garden.d_separated("rain", "sprinkler", given=["season", "slippery"]) else "Yes",
        hint="There are two paths. Knowing the season shuts one. What is `slippery` an effect of?",
        why="`slippery` is an effect of the collider `wet`. If the sprinkler was off, it must have rained.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## The back door

    A school wants to know what tutoring does for grades. The paths that leave `tutoring` along an arrow *are* the
    effect. Those that come in through the back door, by an arrow *into* `tutoring`, are confounding. A set of
    variables is safe to adjust for if it shuts every back-door path, and holds no effect of `tutoring`.
    """)


@app.cell(hide_code=True)
def _(mo, woulda):
    school = woulda.Graph.parse(
        "income -> tutoring; income -> quiet_room -> grades; tutoring -> practice -> grades; "
        "tutoring -> prize; grades -> prize"
    )
    adjust = mo.ui.multiselect(
        ["income", "quiet_room", "practice", "prize"], value=[], label="**Exercise 2.** Choose a set to adjust for:"
    )
    adjust
    return adjust, school


@app.cell(hide_code=True)
def _(adjust, mo, school, woulda):
    _effects = sorted(set(adjust.value) & school.descendants("tutoring"))
    _feedback = woulda.check_answer(
        school.is_backdoor("tutoring", "grades", adjust.value) if adjust.value else None,
        True,
        hint=f"`{_effects[0]}` is an effect of tutoring. Holding it fixed shuts the real path, or opens a false one."
        if _effects
        else "A path that starts with an arrow into `tutoring` is still open.",
        why="The one back-door path runs through `income` and `quiet_room`. Holding either of them fixed shuts it.",
    )
    mo.vstack([school.draw(highlight=adjust.value), _feedback])


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## The front door

    Tobacco companies once argued that a gene might cause both the craving and the cancer. Nobody had measured such
    a gene, so nobody could adjust for it. A graph draws a hidden common cause as a dashed arc.

    Suppose, though, that smoking harms only by leaving tar in the lungs, and that the gene does not touch the tar.
    Then the effect can be found in two hops. Smoking on tar has no open back door. Tar on cancer has one, which
    adjusting for smoking shuts. woulda finds the formula from the graph alone:
    """)


@app.cell
def _(woulda):
    formula = woulda.Graph.parse("smoking -> tar -> cancer; smoking <-> cancer").identify("cancer", do="smoking")
    return (formula,)


@app.cell(hide_code=True)
def _(formula, mo, rows):
    mo.md(f"""
    `{formula}`

    Nothing on its right side has a `do`, so plain records are enough. Let us try it on {rows:,} invented people
    whose gene we never record. Make the gene as strong as you like.
    """)


@app.cell(hide_code=True)
def _(mo):
    gene = mo.ui.slider(0, 0.6, 0.05, value=0.4, label="What the gene adds to the risk of cancer", show_value=True)
    harm = mo.ui.slider(0, 0.3, 0.05, value=0.1, label="What tar adds to it", show_value=True)
    mo.vstack([gene, harm])
    return gene, harm


@app.cell(hide_code=True)
def _(formula, gene, harm, mo, rows, woulda):
    _risk = "".join(f" + {_by.value} * {_name}" for _name, _by in {"gene": gene, "tar": harm}.items() if _by.value)
    people = woulda.SCM(
        noise={"gene": "bernoulli(0.5)"},
        equations={
            "smoking": "bernoulli(0.2 + 0.6 * gene)",
            "tar": "bernoulli(0.1 + 0.8 * smoking)",
            "cancer": f"bernoulli(0.05{_risk})",
        },
    )
    _records = people.sample(rows, seed=0)
    risks = [
        [
            _records.filter(smoking=_x)["cancer"].mean(),
            formula.mean(_records, {"smoking": _x}),
            people.query(f"P(cancer=1 | do(smoking={_x}))").value,
        ]
        for _x in (0, 1)
    ]
    _figure = woulda.chart(
        ["the records, as they are", "the records, by the front door", "the truth"],
        {"not smoking": risks[0], "smoking": risks[1]},
        ylabel="risk of cancer",
        ylim=(0, 0.9),
    )
    mo.vstack([people.graph, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    broken = mo.ui.radio(
        ["pollution -> tar, with pollution recorded", "smoking <-> tar", "cancer -> cough"],
        value=None,
        label="**Exercise 3.** Which of these additions to the graph would spoil the front door?",
    )
    broken
    return (broken,)


@app.cell(hide_code=True)
def _(broken, woulda):
    _spoilers = [
        _edge
        for _edge in broken.options
        if not woulda.Graph.parse(f"smoking -> tar -> cancer; smoking <-> cancer; {_edge.split(',')[0]}").is_frontdoor(
            "smoking", "cancer", "tar"
        )
    ]
    woulda.check_answer(
        broken.value,
        _spoilers[0],
        hint="Each of the two hops must be free of hidden confounding. Which addition opens a back door on one of "
        "them?",
        why="A hidden cause of both smoking and tar confounds the first hop. No formula can then recover the effect.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - Holding a variable fixed shuts chains and forks, and opens colliders.
    - Shut every back-door path, and leave the effects of the action alone.
    - An effect can sometimes be found despite a hidden confounder, and `graph.identify` says when. Its answer is
      only as good as the graph.

    Further reading: Pearl (2009), *Causality*, sections 1.2 and 3.3.
    """)


if __name__ == "__main__":
    app.run()
