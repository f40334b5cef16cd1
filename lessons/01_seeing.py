"""Seeing is not doing: ice cream, thefts and Simpson's paradox"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="Seeing is not doing: ice cream, thefts and Simpson's paradox",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    import woulda

    return mo, woulda


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # 1. Seeing is not doing

    The mayor of a seaside town has a year of records on her desk. On days when the ice cream stalls were busy, the
    police were busy too. Her adviser has a plan: close the stalls, and the thefts will go away.
    """)


@app.cell(hide_code=True)
def _(woulda):
    seaside = woulda.SCM.load("ice-cream")
    busy_days, quiet_days = (seaside.query(f"P(thefts=1 | ice_cream={x})").value for x in (1, 0))
    all_days = seaside.query("P(thefts=1)").value
    woulda.chart(
        ["stalls quiet", "all days", "stalls busy"],
        {"thefts": [quiet_days, all_days, busy_days]},
        ylabel="share of days with a theft",
    )
    return all_days, quiet_days, seaside


@app.cell(hide_code=True)
def _(mo, quiet_days):
    guess = mo.ui.radio(
        [
            f"They fall to {quiet_days:.0%} of days, as when the stalls were quiet",
            "The records alone cannot say",
            "They rise",
        ],
        value=None,
        label="**Predict.** The mayor closes the stalls for a year. What happens to thefts?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(guess, woulda):
    woulda.check_answer(
        guess.value,
        "The records alone cannot say",
        hint="The quiet days in the records were not picked by a mayor. What else was different about them?",
        why="It depends on why the stalls were quiet. For that we need to know how the town works.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## How the town works

    Here is the town as a **structural causal model**: one equation for each variable, saying how it comes about.
    `bernoulli(p)` is a coin that shows 1 with chance `p`. The graph has an arrow wherever one equation reads
    another variable.
    """)


@app.cell
def _(seaside):
    seaside


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Warm days bring crowds, and crowds bring both customers and pickpockets. The equation for `thefts` never
    mentions ice cream. A common cause like `warm` is called a **confounder**.

    We can ask the model two different questions. To **see** is to pick out the days on which the stalls happened to
    be quiet. Those are mostly cold days. To **do** is to throw away the equation for `ice_cream` and set it by
    force, which leaves the weather as it was.
    """)


@app.cell
def _(seaside):
    see = seaside.query("P(thefts=1 | ice_cream=0)").value
    do = seaside.query("P(thefts=1 | do(ice_cream=0))").value
    return do, see


@app.cell(hide_code=True)
def _(all_days, do, mo, see):
    mo.md(f"""
    Seeing gives **{see:.0%}**. Doing gives **{do:.0%}**, against {all_days:.0%} before the ban: the mayor would
    gain nothing.

    ## Build other towns

    Move the sliders. Try to find a town where seeing and doing agree, and then one where ice cream *prevents*
    thefts although the records still blame it. Watch the arrows come and go.
    """)


@app.cell(hide_code=True)
def _(mo):
    weather = mo.ui.slider(0, 0.9, 0.1, value=0.8, label="How much the weather drives sales", show_value=True)
    effect = mo.ui.slider(-0.2, 0.4, 0.05, value=0, label="What ice cream really does to thefts", show_value=True)
    mo.vstack([weather, effect])
    return effect, weather


@app.cell(hide_code=True)
def _(effect, mo, weather, woulda):
    _pull, _effect = round(weather.value, 2), round(effect.value, 2)
    town = woulda.SCM(
        equations={
            "warm": "bernoulli(0.5)",
            "ice_cream": f"bernoulli(0.5 + {_pull} * (warm - 0.5))" if _pull else "bernoulli(0.5)",
            "thefts": f"bernoulli(0.2 + 0.4 * warm + {_effect} * ice_cream)"
            if _effect
            else "bernoulli(0.2 + 0.4 * warm)",
        }
    )
    _figure = woulda.chart(
        ["see: in the records", "do: by decree"],
        {
            _label: [
                town.query(f"P(thefts=1 | {_given})").value for _given in (f"ice_cream={_x}", f"do(ice_cream={_x})")
            ]
            for _x, _label in enumerate(["stalls quiet", "stalls busy"])
        },
        ylabel="share of days with a theft",
        ylim=(0, 1.05),
    )
    mo.vstack([town.graph, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    agree = mo.ui.radio(
        [
            "When ice cream has no effect on thefts",
            "When the weather does not drive sales",
            "When there are enough records",
        ],
        value=None,
        label="**Exercise 1.** When do seeing and doing give the same answer?",
    )
    agree
    return (agree,)


@app.cell(hide_code=True)
def _(agree, woulda):
    woulda.check_answer(
        agree.value,
        "When the weather does not drive sales",
        hint="The bars above are exact, as if from endless records. Set each slider to 0 in turn.",
        why="Then sales are a coin toss, and the records are an experiment. That is why experimenters toss coins.",
    )


@app.cell(hide_code=True)
def _(woulda):
    stones = woulda.SCM.load("simpson")
    cure = {
        (_stone, _treatment): stones.query(f"P(recovery=1 | stone='{_stone}', treatment='{_treatment}')").value
        for _stone in ("small", "large")
        for _treatment in ("open", "keyhole")
    }
    overall = {_x: stones.query(f"P(recovery=1 | treatment='{_x}')").value for _x in ("open", "keyhole")}
    large = stones.query("P(stone='large')").value
    return cure, large, overall, stones


@app.cell(hide_code=True)
def _(cure, mo, overall):
    mo.md(f"""
    ## Simpson's paradox

    That town was invented. These patients were real. In 1986 Charig and his colleagues compared two operations for
    kidney stones:

    | Share cured | Open surgery | Keyhole surgery |
    |---|--:|--:|
    | Small stones | **{cure["small", "open"]:.0%}** | {cure["small", "keyhole"]:.0%} |
    | Large stones | **{cure["large", "open"]:.0%}** | {cure["large", "keyhole"]:.0%} |
    | All patients | {overall["open"]:.0%} | **{overall["keyhole"]:.0%}** |

    Open surgery wins for small stones, wins for large stones, and loses overall.
    """)


@app.cell(hide_code=True)
def _(mo):
    operation = mo.ui.radio(
        ["Open surgery", "Keyhole surgery"],
        value=None,
        label="**Predict.** You have a stone of unknown size. On these figures, which operation is likelier to "
        "cure you?",
    )
    operation
    return (operation,)


@app.cell(hide_code=True)
def _(operation, woulda):
    woulda.check_answer(
        operation.value,
        "Open surgery",
        hint="Your stone is either small or large, and choosing an operation will not change which.",
        why="It is better whichever stone you have. It looks worse overall only because surgeons gave it the hard "
        "cases.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Be the head of surgery. The slider sets how many of the large stones go to open surgery; as many of the small
    ones go to keyhole surgery. Neither operation gets any better or worse. Find where the records start to mislead.
    """)


@app.cell(hide_code=True)
def _(mo):
    sorting = mo.ui.slider(
        0.5, 0.95, 0.05, value=0.75, label="Share of large stones sent to open surgery", show_value=True
    )
    sorting
    return (sorting,)


@app.cell(hide_code=True)
def _(mo, sorting, stones, woulda):
    _share = round(sorting.value, 2)
    hospital = stones.do(
        treatment=f"bernoulli({_share} if stone == 'small' else 1 - {_share})" if _share > 0.5 else "bernoulli(0.5)"
    )
    _figure = woulda.chart(
        ["see: in the records", "do: given to everyone"],
        {
            _x: [
                hospital.query(f"P(recovery=1 | {_given})").value
                for _given in (f"treatment='{_x}'", f"do(treatment='{_x}')")
            ]
            for _x in ("open", "keyhole")
        },
        ylabel="share cured",
        ylim=(0, 1),
    )
    mo.vstack([hospital.graph, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    When the confounder is in the records, doing can be worked out from seeing. Take the cure rate for each size of
    stone, and weigh it by how common that size is among *all* patients. This is called **adjusting** for the stone:

    `P(cure | do(open)) = P(cure | open, small) P(small) + P(cure | open, large) P(large)`
    """)


@app.cell(hide_code=True)
def _(large, mo):
    adjusted = mo.ui.text(
        value="",
        label=f"**Exercise 2.** Of all patients, {large:.0%} have large stones. What share would open surgery cure, "
        "if all had it?",
    )
    adjusted
    return (adjusted,)


@app.cell(hide_code=True)
def _(adjusted, cure, large, overall, stones, woulda):
    woulda.check_answer(
        adjusted.value,
        stones.query("P(recovery=1 | do(treatment='open'))").value,
        within=0.01,
        hint=f"Weigh the two rates in the table's first column by {1 - large:.2f} and {large:.2f}.",
        why=f"That is {cure['small', 'open']:.2f} × {1 - large:.2f} + {cure['large', 'open']:.2f} × {large:.2f}, "
        f"well above the {overall['open']:.0%} in the records.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - `P(Y | X)` picks out cases, and `P(Y | do(X))` changes the world. A confounder drives them apart.
    - More records do not close the gap. Tossing a coin does, and so does adjusting for the confounder.
    - The table cannot tell you what to adjust for. The graph can, and that is lesson 2.

    Further reading: Peters, Janzing and Schölkopf (2017), *Elements of Causal Inference*, chapter 6.
    """)


if __name__ == "__main__":
    app.run()
