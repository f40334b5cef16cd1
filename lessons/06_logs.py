"""When logs lie: off-policy evaluation, bounds and sensitivity"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="When logs lie: off-policy evaluation, bounds and sensitivity",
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
    # 6. When logs lie

    A shop's assistants hand out coupons as they see fit, and the till logs who got one and who bought. The manager
    asks you: *should we give a coupon to everyone?* Judging a new policy from the log of an old one is called
    **off-policy evaluation**.

    We will keep the true model beside us, to see who is right. In it, keen customers buy more, and assistants
    favour them. The coupon itself puts people off a little: it makes the goods look cheap.
    """)


@app.cell
def _(woulda):
    def shop(favour, logged):
        chance = f"0.5 + {favour} * (keen - 0.5)" if favour else "0.5"
        model = woulda.SCM(
            equations={
                "keen": "bernoulli(0.5)",
                "coupon": f"bernoulli({chance})",
                "bought": "bernoulli(0.2 + 0.5 * keen - 0.05 * coupon)",
            },
            hidden=[] if logged else ["keen"],
        )
        return woulda.Problem(model, action="coupon", reward="bought", observe=["keen"] if logged else [])

    return (shop,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## A log that holds the reason

    Suppose first that the till also logs who is keen. The *naive* estimate is the mean over those who got a coupon,
    and they are not typical. There are two repairs, and a way to combine them:

    - **Inverse propensity weighting** (`ipw`). A customer who had one chance in ten of a coupon, and got it, stands
      for ten.
    - **Regression.** Learn what each kind of customer does with a coupon, and average over all customers.
    - **Doubly robust.** Regression, corrected by weighting its errors. It is right if either of the two is.
    """)


@app.cell
def _(rows, shop, woulda):
    open_shop = shop(favour=0.6, logged=True)
    full_log = woulda.collect(open_shop, "natural", rows, seed=0)
    repaired = woulda.evaluate(full_log, "always:1")
    return open_shop, repaired


@app.cell(hide_code=True)
def _(open_shop, repaired, woulda):
    truth = open_shop.scm.query("E[bought | do(coupon=1)]").value
    methods = ["naive", "ipw", "regression", "doubly-robust"]
    woulda.chart(
        ["today", *methods, "the truth"],
        {"sales": [*(repaired[_name].value for _name in ["logged", *methods]), truth]},
        ylabel="share who buy",
        title="Sales today, and estimates of sales with coupons for all",
    )
    return methods, truth


@app.cell(hide_code=True)
def _(mo, open_shop):
    dull = open_shop.scm.query("P(coupon=1 | keen=0)").value
    weight = mo.ui.text(
        value="",
        label=f"**Exercise 1.** A customer who is not keen gets a coupon with chance {dull:.2g}. What weight does "
        "`ipw` give him?",
    )
    weight
    return dull, weight


@app.cell(hide_code=True)
def _(dull, weight, woulda):
    woulda.check_answer(
        weight.value,
        1 / dull,
        hint="Of every ten such customers, how many get a coupon? They must speak for all ten.",
        why=f"The weight is 1 / {dull:.2g}. Rare choices get large weights, which is why weighting can be noisy.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## A log that does not

    Real assistants read keenness in a face, and no till logs that.
    """)


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.radio(
        ["They disagree, which warns you", "They agree, and are right", "They agree, and are wrong"],
        value=None,
        label="**Predict.** Without the column `keen`, what do the four estimators do?",
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(guess, woulda):
    woulda.check_answer(
        guess.value,
        "They agree, and are wrong",
        hint="Each repair works by comparing customers of the same kind. What is left when the log shows only one "
        "kind?",
        why="They all fall back to the naive mean, each with a narrow interval. Their agreement proves nothing.",
    )


@app.cell(hide_code=True)
def _(mo):
    favour = mo.ui.slider(0, 0.9, 0.1, value=0.6, label="How strongly assistants favour the keen", show_value=True)
    favour
    return (favour,)


@app.cell(hide_code=True)
def _(favour, methods, mo, rows, shop, truth, woulda):
    closed_shop = shop(round(favour.value, 2), logged=False)
    log = woulda.collect(closed_shop, "natural", rows, seed=0)
    fooled = woulda.evaluate(log, "always:1")
    _figure = woulda.chart(
        ["today", *methods, "the truth"],
        {"sales": [*(fooled[_name].value for _name in ["logged", *methods]), truth]},
        ylabel="share who buy",
        ylim=(0, 0.75),
    )
    mo.vstack([closed_shop.graph, _figure], align="center")


@app.cell(hide_code=True)
def _(rows, shop, woulda):
    history = woulda.collect(shop(favour=0.6, logged=False), "natural", rows, seed=0)
    treated = history.table["coupon"].mean()
    treated_and_bought = (history.table["coupon"] * history.table["bought"]).mean()
    doubts = woulda.evaluate(history, "always:1", sensitivity=True)
    return doubts, history, treated, treated_and_bought


@app.cell(hide_code=True)
def _(mo, treated, treated_and_bought):
    mo.md(f"""
    ## What the log can still promise

    Go back to the first shop, without its column `keen`. In its log, {treated:.0%} of customers got a coupon, and
    {treated_and_bought:.0%} of all customers both got one and bought. For those who got one, the new policy changes
    nothing. About the others we know nothing at all: with a coupon, every one of them might have bought, or none.
    """)


@app.cell(hide_code=True)
def _(mo):
    upper = mo.ui.text(
        value="", label="**Exercise 2.** With coupons for all, what is the *highest* share that could buy?"
    )
    upper
    return (upper,)


@app.cell(hide_code=True)
def _(doubts, treated, treated_and_bought, truth, upper, woulda):
    woulda.check_answer(
        upper.value,
        doubts["manski"].bound_high,
        within=0.015,
        hint="Count those who got a coupon and bought. Then suppose that everyone who got none would have bought.",
        why=f"That is {treated_and_bought:.2f} + {1 - treated:.2f}. The lowest is {doubts['manski'].bound_low:.2f}. "
        "These "
        f"are Manski's bounds, and the truth, {truth:.2f}, lies between them whatever the assistants were up to.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Bounds like these are safe, and often too wide to decide anything. **Sensitivity analysis** lies between blind
    trust and total doubt. Suppose that a hidden cause can change the odds of a coupon by at most a factor Λ. At Λ =
    1 there is no confounding, and as Λ grows the bounds open towards Manski's.
    """)


@app.cell(hide_code=True)
def _(mo):
    odds = mo.ui.slider(1, 6, 0.25, value=1.5, label="The Λ that you are willing to believe", show_value=True)
    odds
    return (odds,)


@app.cell(hide_code=True)
def _(doubts, history, mo, odds, truth, woulda):
    _ratios = [1 + _step / 4 for _step in range(21)]
    _table = woulda.evaluate(history, "always:1", sensitivity=_ratios).table().filter(estimator="sensitivity")
    _here, _today = _table.filter(odds_ratio=odds.value).row(0, named=True), doubts["logged"].value
    _verdict = (
        "**coupons for all would help**" if _here["bound_low"] > _today else "**the log cannot say** whether they help"
    )
    _figure = woulda.chart(
        _table["odds_ratio"],
        {
            "highest": _table["bound_high"],
            "lowest": _table["bound_low"],
            "today": [_today] * len(_table),
            "the truth": [truth] * len(_table),
        },
        mark=odds.value,
        xlabel="Λ",
        ylabel="share who buy",
    )
    _said = (
        f"If you are right, sales would be from {_here['bound_low']:.2f} to {_here['bound_high']:.2f}, so {_verdict}."
    )
    mo.vstack([_figure, mo.md(_said)], align="center")


@app.cell(hide_code=True)
def _(mo):
    tipping = mo.ui.text(value="", label="**Exercise 3.** At about which Λ does the case for coupons collapse?")
    tipping
    return (tipping,)


@app.cell(hide_code=True)
def _(doubts, dull, open_shop, tipping, woulda):
    _usual = open_shop.scm.query("P(coupon=1)").value
    real_odds = (_usual / (1 - _usual)) / (dull / (1 - dull))
    woulda.check_answer(
        tipping.value,
        doubts["tipping-point"].odds_ratio,
        within=0.26,
        hint="Find where the lowest value meets today's sales.",
        why=f"That is the tipping point. In this shop keenness really changes the odds {real_odds:.0f}-fold, so "
        "doubt was wise.",
    )


@app.cell(hide_code=True)
def _(doubts, mo):
    mo.md(f"""
    ## What to tell the manager

    woulda says it in one paragraph, with the assumption that each claim rests on:

    > {doubts.headline}

    And if the answer matters, toss a coin for a few weeks. A trial logs its own propensities, and nothing hidden
    can sway a coin.
    """)


@app.cell
def _(rows, shop, woulda):
    trial = woulda.collect(shop(favour=0.6, logged=False), "uniform", rows, seed=0)
    settled = woulda.evaluate(trial, "always:1")
    return (settled,)


@app.cell(hide_code=True)
def _(mo, settled, truth):
    mo.md(f"""
    The trial gives {settled["ipw"].value:.3f}, with a 95% interval from {settled["ipw"].low:.3f} to
    {settled["ipw"].high:.3f}. The truth is {truth:.3f}.

    ## What to keep

    - Weighting and regression repair a log only if it holds every reason for the choices in it.
    - A confidence interval measures noise, and says nothing of confounding.
    - Report bounds and a tipping point, and ask someone who knows the shop whether that Λ is believable.

    Further reading: Dudík, Erhan, Langford and Li (2014), "Doubly Robust Policy Evaluation and Optimization";
    Manski (1990), "Nonparametric Bounds on Treatment Effects".
    """)


if __name__ == "__main__":
    app.run()
