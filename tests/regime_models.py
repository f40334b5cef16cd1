"""Problems with several decisions whose natural logs are confounded, but only by what the lists show."""

from woulda import SCM, Problem

FULL = {"X1": ["S1"], "X2": ["S1", "X1", "S2"]}


def finite():
    equations = {
        "S1": "bernoulli(0.5)",
        "X1": "bernoulli(0.25 + 0.5 * S1)",
        "S2": "bernoulli(0.2 + 0.3 * (X1 == S1) + 0.3 * S1)",
        "X2": "bernoulli(0.2 + 0.3 * S2 + 0.3 * S1)",
        "Y": "bernoulli(0.05 + 0.3 * S2 + 0.2 * (X2 == S2) + 0.4 * S1)",
    }
    return Problem(SCM(equations=equations), decisions=FULL, reward="Y")


def null_paradox():
    """No treatment has any effect. S is an effect of X1, a cause of X2, and shares a hidden cause with Y."""
    equations = {
        "X1": "bernoulli(0.5)",
        "S": "bernoulli(0.1 + 0.4 * X1 + 0.45 * U)",
        "X2": "bernoulli(0.2 + 0.6 * S)",
        "Y": "normal(2 * U, 0.5)",
    }
    scm = SCM(noise={"U": "bernoulli(0.5)"}, equations=equations)
    return Problem(scm, decisions={"X1": [], "X2": ["X1", "S"]}, reward="Y")


def curved():
    equations = {
        "S1": "normal(0, 1)",
        "X1": "bernoulli(0.15 + 0.7 * sigmoid(S1 * S1 - 1))",
        "S2": "normal(sin(2 * S1) + X1 * (1 - abs(S1)), 0.7)",
        "X2": "bernoulli(0.15 + 0.7 * sigmoid(2 * S2 - X1))",
        "Y": "normal(S1 * S1 + tanh(2 * S2) + X2 * (S2 - 0.3) + 0.5 * X1 * X2, 1)",
    }
    return Problem(SCM(equations=equations), decisions=FULL, reward="Y")


def chain(stages):
    """Each decision sees only the latest state, but comes naturally from the one before too."""
    equations = {"S0": "bernoulli(0.5)", "X0": "bernoulli(0.3 + 0.4 * S0)"}
    for now in range(1, stages):
        equations[f"S{now}"] = f"bernoulli(0.15 + 0.4 * S{now - 1} + 0.3 * X{now - 1})"
        equations[f"X{now}"] = f"bernoulli(0.25 + 0.2 * S{now} + 0.3 * S{now - 1})"
    terms = " + ".join(f"S{now} * (1 + 0.5 * X{now}) - 0.3 * X{now}" for now in range(stages))
    equations["Y"] = f"normal({terms}, 0.5)"
    decisions = {f"X{now}": [f"S{now}"] for now in range(stages)}
    return Problem(SCM(equations=equations), decisions=decisions, reward="Y")


def labelled():
    equations = {
        "stage": "['early', 'late'][bernoulli(0.4)]",
        "first": "['drug', 'surgery', 'wait'][categorical([0.2, 0.6, 0.2] if stage == 'late' else [0.4, 0.2, 0.4])]",
        "response": "['none', 'good'][bernoulli(0.5 - 0.3 * (stage == 'late') + 0.3 * (first == 'surgery'))]",
        "second": "['stay', 'switch'][bernoulli(0.7 if response == 'none' else 0.25)]",
        "Y": "bernoulli(0.3 + 0.2 * (stage == 'early') + 0.4 * ((response == 'good') == (second == 'stay')) "
        "+ 0.2 * (response == 'good') - 0.25 * (first == 'surgery') * (stage == 'early') - 0.15 * (first == 'wait') "
        "- 0.1 * (first == 'drug'))",
    }
    return Problem(SCM(equations=equations), decisions={"first": ["stage"], "second": ["response"]}, reward="Y")
