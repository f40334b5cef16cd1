"""Counterfactuals: abduction, action and prediction, and what is fair"""

import marimo

__generated_with = "0.26.1"
app = marimo.App(
    app_title="Counterfactuals: abduction, action and prediction, and what is fair",
)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    import woulda

    return mo, woulda


@app.cell(hide_code=True)
def _(woulda):
    eyes = woulda.SCM.load("eye-disease")
    blind_if_treated, blind_if_not = (eyes.query(f"P(B=1 | do(T={_x}))").value for _x in (1, 0))
    return blind_if_not, blind_if_treated, eyes


@app.cell(hide_code=True)
def _(blind_if_not, blind_if_treated, mo):
    mo.md(f"""
    # 3. What would have happened

    A doctor treats a patient for an eye disease. It is the right decision: {blind_if_not:.0%} of untreated patients
    go blind, and only {blind_if_treated:.0%} of treated ones. But this patient goes blind, and asks: *what if you
    had left me alone?*

    No experiment can answer him, since he cannot be both treated and untreated. A model can. In this one, `T` is
    the treatment, `B` is blindness, and `N` is a rare condition that no test can find.
    """)


@app.cell
def _(eyes):
    eyes


@app.cell(hide_code=True)
def _(mo):
    guess = mo.ui.text(
        value="", label="**Predict.** What is the chance that he would have gone blind without treatment?"
    )
    guess
    return (guess,)


@app.cell(hide_code=True)
def _(blind_if_not, eyes, guess, woulda):
    woulda.check_answer(
        guess.value,
        eyes.query("P(B[T=0]=1 | T=1, B=1)").value,
        hint=f"{blind_if_not:.0%} is the answer for a new patient. Put T = 1 and B = 1 into the equation: what must "
        "N be?",
        why="He must have the rare condition, and with it an untreated patient keeps his sight.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Three steps

    Every "what if" about the past is answered in the same way.

    1. **Abduction.** Use what happened to learn about the luck behind it: here, `N`.
    2. **Action.** Change the decision, and keep the luck.
    3. **Prediction.** Run the model again.
    """)


@app.cell
def _(eyes):
    this_patient = eyes.abduct("T=1, B=1")  # abduction
    left_alone = this_patient.do(T=0)  # action
    goes_blind = left_alone.query("P(B=1)").value  # prediction

    in_one_line = eyes.query("P(B[T=0]=1 | T=1, B=1)").value  # B[T=0] is B in the world where T is set to 0
    return goes_blind, in_one_line, this_patient


@app.cell(hide_code=True)
def _(eyes, goes_blind, in_one_line, mo, this_patient):
    mo.md(f"""
    Abduction raises the chance of the rare condition from {eyes.query("P(N=1)").value:.0%} to
    {this_patient.query("P(N=1)").value:.0%}. His chance of blindness without treatment is then {goes_blind:.0%},
    and the one-line query agrees: {in_one_line:.0%}. The decision was right, *and* it cost him his sight. Both are
    true, because they answer different questions.

    ## Two worlds that no experiment can tell apart

    A headache pill has been through an enormous trial. There are four kinds of people: those who get better either
    way, those who never do, those whom the pill helps, and those whom it harms. We cannot see who is which. The
    slider adds people who are harmed, and just as many who are helped.
    """)


@app.cell
def _(woulda):
    def pill_world(harmed):
        helped, either_way = 0.2 + harmed, 0.4 - harmed
        return woulda.SCM(
            noise={"kind": f"categorical([{either_way}, {either_way}, {helped}, {harmed}])"},
            values={"kind": ["always", "never", "helped", "harmed"]},
            equations={
                "pill": "bernoulli(0.5)",
                "better": "kind == 'always' or kind == ('helped' if pill else 'harmed')",
            },
        )

    return (pill_world,)


@app.cell(hide_code=True)
def _(mo):
    harmed = mo.ui.slider(0, 0.4, 0.05, value=0, label="Share of people whom the pill harms", show_value=True)
    harmed
    return (harmed,)


@app.cell(hide_code=True)
def _(harmed, mo, pill_world, woulda):
    pills = pill_world(round(harmed.value, 2))
    _questions = {
        "better without the pill": "P(better=1 | do(pill=0))",
        "better with the pill": "P(better=1 | do(pill=1))",
        "took it and got better: was it the pill?": "P(better[pill=0]=0 | pill=1, better=1)",
    }
    _figure = woulda.chart(
        list(_questions),
        {"chance": [pills.query(_q).value for _q in _questions.values()]},
        ylabel="chance",
        ylim=(0, 1.1),
    )
    _kinds = ", ".join(f"{_share:.0%} {_kind}" for _kind, _share in pills.query("P(kind)").value.items())
    mo.vstack([mo.md(f"This world's people: {_kinds}."), _figure], align="center")


@app.cell(hide_code=True)
def _(mo, pill_world):
    credit = [pill_world(_harmed).query("P(better[pill=0]=0 | pill=1, better=1)").value for _harmed in (0, 0.4)]
    settle = mo.ui.radio(
        [
            "A trial a thousand times as large",
            "Knowing that the pill never harms anyone",
            "A second trial, with new people",
        ],
        value=None,
        label=f"**Exercise 1.** The last bar runs from {credit[0]:.2f} to {credit[1]:.2f}. What would pin it down?",
    )
    settle
    return credit, settle


@app.cell(hide_code=True)
def _(credit, settle, woulda):
    woulda.check_answer(
        settle.value,
        "Knowing that the pill never harms anyone",
        hint="Trials show only the first two bars. Did those move?",
        why=f"That is the left end of the slider, so the answer would be {credit[0]:.2f}. It is an assumption about "
        "the "
        "mechanism. Trials alone give only the bounds.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## Is it fair?

    An insurer prices drivers by how flashy their cars are, since reckless drivers like flashy cars. So do the
    members of one group, who are no more reckless than anyone else. The insurer is proud that its formula never
    looks at the group.

    A price is **counterfactually fair** if each person would have paid the same had they been in the other group,
    with everything that the group does not cause kept as it was.
    """)


@app.cell
def _(woulda):
    def insurer(correction):
        score = f"flashy - {correction} * group" if correction else "flashy"
        return woulda.SCM(
            equations={
                "group": "bernoulli(0.5)",
                "reckless": "categorical([0.4, 0.3, 0.2, 0.1])",
                "flashy": "reckless + 2 * group",
                "price": f"400 + 100 * ({score})",
            }
        )

    return (insurer,)


@app.cell(hide_code=True)
def _(mo):
    blind = mo.ui.radio(
        ["Yes", "No"], value=None, label="**Predict.** With no correction, the price ignores the group. Is it fair?"
    )
    blind
    return (blind,)


@app.cell(hide_code=True)
def _(blind, insurer, woulda):
    unfairness = insurer(0).query("E[price[group=1] - price[group=0]]").value
    woulda.check_answer(
        blind.value,
        "No" if unfairness else "Yes",
        hint="Follow the arrows from `group`. Had this driver been in the other group, would she own the same car?",
        why=f"The group reaches the price through the car. The same driver pays {unfairness:.0f} more in group 1.",
    )


@app.cell(hide_code=True)
def _(mo):
    correction = mo.ui.slider(0, 3, 0.25, value=0, label="Correction for the group", show_value=True)
    correction
    return (correction,)


@app.cell(hide_code=True)
def _(correction, insurer, mo, woulda):
    prices = insurer(correction.value)
    _cars = [2, 3, 4]
    _figure = woulda.chart(
        [f"in group 1, with flashy = {_car}" for _car in _cars],
        {
            _label: [prices.query(f"E[{_price} | group=1, flashy={_car}]").value for _car in _cars]
            for _label, _price in {"pays": "price", "would have paid in group 0": "price[group=0]"}.items()
        },
        ylabel="price",
        ylim=(0, 900),
    )
    mo.vstack([prices.graph, _figure], align="center")


@app.cell(hide_code=True)
def _(mo):
    fair = mo.ui.text(value="", label="**Exercise 2.** Which correction makes the price counterfactually fair?")
    fair
    return (fair,)


@app.cell(hide_code=True)
def _(fair, insurer, woulda):
    woulda.check_answer(
        fair.value,
        insurer(0).query("E[flashy[group=1] - flashy[group=0]]").value,
        hint="Move the slider until each driver's two bars are level.",
        why="It takes away exactly what the group adds to the car, so the price depends on recklessness alone. "
        "To be fair, the formula had to look at the group.",
    )


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## What to keep

    - A counterfactual keeps the luck and changes the decision: abduction, action, prediction.
    - Seeing, doing and imagining form a ladder. Models that agree on one rung can disagree on the next.
    - So a claim about blame, credit or fairness rests on a model, and is only as good as that model.

    Further reading: Peters, Janzing and Schölkopf (2017), *Elements of Causal Inference*, chapters 3 and 6; Kusner,
    Loftus, Russell and Silva (2017), "Counterfactual Fairness".
    """)


if __name__ == "__main__":
    app.run()
