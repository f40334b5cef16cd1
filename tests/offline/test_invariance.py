import itertools

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.linalg import hadamard

import woulda
from woulda import SCM, Log, Problem, WouldaError, invariant_prediction
from woulda._base.progress import ProgressBar
from woulda.offline.invariance import icp
from woulda.offline.invariance.terms import input_sets


def chain(rng, effect=lambda x: x, noise=None, copy_noise=(1, 2), rows=(1000, 1000)):
    """X -> Y -> Z, in two domains that scale the noise of X and Z."""
    tables = []
    for scale, blur, count in zip((1, 2), copy_noise, rows, strict=True):
        x = scale * rng.normal(size=count)
        y = effect(x) + (noise(count) if noise else rng.normal(size=count))
        tables.append({"X": x, "Y": y, "Z": y + blur * rng.normal(size=count)})
    return tables


def cues(rng, rows=5000):
    tables = []
    for flip in (0.1, 0.2):
        cause = rng.random(rows) < 0.5
        answer = cause ^ (rng.random(rows) < 0.25)
        tables.append({"C": cause, "S": answer ^ (rng.random(rows) < flip), "G": answer})
    return tables


def five_copies(rng, noisy_target):
    tables = []
    for scale in (0.2, 2, 5):
        x, first, second = rng.normal(size=(3, 5, 1000))
        x *= 2**0.5 * scale
        y = x + first * (scale if noisy_target else 1)
        z = y + second * (1 if noisy_target else scale)
        tables.append({f"X{k}": x[k] for k in range(5)} | {f"Z{k}": z[k] for k in range(5)} | {"Y": y.sum(axis=0)})
    return tables


@pytest.mark.parametrize("linear", [True, False])
def test_icp_finds_the_cause_in_a_chain_or_rejects_everything(linear):
    rng = np.random.default_rng(1)
    found = [invariant_prediction(chain(rng), "Y", linear=linear) for _ in range(100)]
    assert {(each.causes, each.rejected) for each in found} <= {(("X",), False), ((), True)}
    assert sum(each.rejected for each in found) <= 9
    weights = [each.weights for each in found if not each.rejected]
    assert np.mean([[each["X"], each["Z"]] for each in weights], axis=0) == pytest.approx([1, 0], abs=0.01)


@pytest.mark.parametrize("form", ["heavy tails", "skewed, in unequal domains", "square", "sine", "few rows"])
def test_icp_keeps_its_guarantee_where_the_noise_is_not_normal_or_the_effect_not_linear(form):
    rng = np.random.default_rng(2)
    options = {
        "heavy tails": {"noise": lambda count: rng.standard_t(3, count), "copy_noise": (0.2, 0.2)},
        "skewed, in unequal domains": {"noise": lambda count: rng.lognormal(size=count), "rows": (100, 1500)},
        "square": {"effect": np.square, "copy_noise": (0.2, 0.2)},
        "sine": {"effect": lambda x: 2 * np.sin(x), "copy_noise": (0.2, 0.2)},
        "few rows": {"rows": (12, 40), "copy_noise": (0.2, 0.2)},
    }[form]
    found = [invariant_prediction(chain(rng, **options), "Y") for _ in range(100)]
    assert sum("Z" in each.causes for each in found) <= 9  # the 97th percentile, at a rate of 5%
    assert sum(("X",) in each.accepted for each in found) >= 88


@pytest.mark.parametrize("form", ["table", "logistic", "count", "amount"])
def test_icp_accepts_the_cause_of_a_target_whose_variance_moves_with_its_mean(form):
    rng = np.random.default_rng(13)
    draw = {
        "table": lambda x: rng.random(600) < 0.05 + 0.45 * x,
        "logistic": lambda x: x + rng.logistic(size=600) > 0,
        "count": lambda x: rng.poisson(np.exp(x / 2)),
        "amount": lambda x: np.exp(x / 2) * rng.gamma(4, size=600),
    }[form]

    def table(shift):
        x = rng.normal(shift, 1, 600)
        x = x > 1 if form == "table" else x
        y = draw(x)
        return {"X": x, "Y": y, "Z": y + rng.normal(0, 0.3, 600)}

    found = [invariant_prediction([table(0), table(2)], "Y") for _ in range(40)]
    assert sum(("X",) in each.accepted for each in found) >= 35
    assert sum("Z" in each.causes for each in found) <= 4


def test_a_chance_stays_from_0_to_1_and_names_its_label():
    rng = np.random.default_rng(14)
    tables = {
        site: {"X": (x := rng.normal(size=500)), "Y": np.where(x + rng.logistic(size=500) > 0, "well", "ill")}
        for site in "ab"
    }
    found = invariant_prediction(tables, "Y", alpha=0.001, linear=True)
    assert found.predict({"X": [-9.0, 0.0, 9.0]}) == pytest.approx([0, 0.5, 1], abs=0.05)
    assert str(found).startswith("Y = 'well' is predicted from X.")


def test_it_says_when_its_predictor_reads_an_input_that_may_be_no_cause():
    rng = np.random.default_rng(15)
    alike = invariant_prediction([chain(rng)[0], chain(rng)[0]], "Y", alpha=0.001)
    assert alike.inputs == ("X", "Z") and "reads 'X', 'Z', which may be no cause" in str(alike)
    assert not invariant_prediction(chain(rng), "Y", alpha=0.001).notes


def test_logs_whose_actions_follow_the_cue_are_pointed_to_the_agent():
    logs = [woulda.collect(Problem.load("flipping-cue", flip=flip), episodes=5000, seed=0) for flip in (0.1, 0.4)]
    assert "The agent 'invariant' allows for that" in str(invariant_prediction(logs))


def test_a_linear_search_of_a_curved_effect_names_a_false_cause():
    rng = np.random.default_rng(3)
    samples = [chain(rng, np.square, copy_noise=(0.2, 0.2)) for _ in range(10)]
    assert sum(invariant_prediction(each, "Y", linear=True).causes == ("Z",) for each in samples) >= 7


def test_a_curved_predictor_holds_in_a_new_domain():
    found = invariant_prediction(chain(np.random.default_rng(4), np.square), "Y", alpha=0.001)
    assert (found.inputs, found.weights) == (("X",), None)
    assert found.predict({"x": [-2.0, 0.0, 3.0]}) == pytest.approx([4, 0, 9], abs=0.25)


def test_a_domain_that_acts_on_the_target_leaves_no_invariant_set():
    rng = np.random.default_rng(5)
    scales = iter((1, 3))
    found = invariant_prediction(chain(rng, noise=lambda count: next(scales) * rng.normal(size=count)), "Y")
    assert (found.rejected, found.causes, found.inputs, found.accepted) == (True, (), (), {})
    assert "No set of inputs is invariant for Y" in str(found)


@pytest.mark.parametrize("sizes", [(60, 90), (50, 70, 200)])
def test_the_p_values_are_those_of_a_regression_for_each_set(sizes):
    rng = np.random.default_rng(6)
    domain = np.repeat(range(len(sizes)), sizes)
    design = np.column_stack([np.ones(len(domain)), rng.normal(0.2 * domain, 1 + 0.2 * domain, (3, len(domain))).T])
    target = design[:, 1] + rng.standard_t(6, len(domain))
    chosen = np.roll(input_sets(3, None, held=1), 1, axis=1)
    found = icp.compare_residuals(design, target, np.array(sizes), chosen, ProgressBar(8, "", False)).if_added
    for has, p_value in zip(chosen, found, strict=True):
        hat = design[:, has] @ np.linalg.pinv(design[:, has])
        left = target - hat @ target
        share = 2 / (max(stats.kurtosis(left, fisher=False), 3) - 1)
        tests = []
        for number in range(len(sizes)):
            sides = domain == number, domain != number
            freedom = [side.sum() - max(hat.diagonal()[side].sum(), 1) for side in sides]
            variance = [left[side].var() * side.sum() / free for side, free in zip(sides, freedom, strict=True)]
            errors = np.array([each / side.sum() for each, side in zip(variance, sides, strict=True)])
            t = (left[sides[0]].mean() - left[sides[1]].mean()) / errors.sum() ** 0.5
            below = stats.f.cdf(variance[0] / variance[1], *np.multiply(freedom, share))
            tests += [
                2 * stats.t.sf(abs(t), errors.sum() ** 2 / (errors**2 / freedom).sum()),
                2 * min(below, 1 - below),
            ]
        assert p_value == pytest.approx(min(min(tests) * (2 if len(sizes) == 2 else 6), 1), rel=1e-5, abs=1e-9)


def test_on_the_flipping_cue_the_empty_set_is_accepted_too_so_the_best_set_is_what_to_act_on():
    rng = np.random.default_rng(7)
    found = [invariant_prediction(cues(rng), "G") for _ in range(30)]
    assert not any("S" in each.inputs for each in found)
    assert sum(each.inputs == ("C",) and each.causes == () for each in found) >= 25
    best = next(each for each in found if each.inputs)
    assert best.predict({"C": [False, True]}) == pytest.approx([0.25, 0.75], abs=0.03)


@pytest.mark.parametrize(("penalty", "weights"), [(0, [0.331, 0.669]), (100, [0.958, 0.154]), (1e4, [0.997, 0.036])])
def test_irm_has_the_exact_weights_of_a_chain(penalty, weights):
    a, b, c = hadamard(16)[1:4] * 1.0  # with the exact moments of independent noise
    tables = [{"X": e * a, "Y": e * (a + b), "Z": e * (a + b) + c} for e in (0.2, 2)]
    found = invariant_prediction(tables, "Y", "irm", penalty=penalty)
    assert list(found.weights.values()) == pytest.approx(weights, abs=5e-4)


@pytest.mark.parametrize(("penalty", "weights"), [(0, [1.099, 1.735]), (None, [1.114, 0.018])])
def test_irm_has_the_exact_log_odds_of_the_flipping_cue_and_does_not_stay_at_zero(penalty, weights):
    tables = []
    for tenths in (1, 2):
        cause, slip, flip = np.array(list(itertools.product((0, 1), (0, 0, 0, 1), np.arange(10) < tenths))).T
        tables.append({"C": 2 * cause - 1, "S": 2 * (cause ^ slip ^ flip) - 1, "G": cause ^ slip})
    found = invariant_prediction(tables, "G", "irm", penalty=penalty)
    assert list(found.weights.values()) == pytest.approx(weights, abs=5e-4)
    assert found.predict({"C": [1], "S": [1]}) == pytest.approx([1 / (1 + np.exp(-sum(weights)))], abs=1e-3)


def test_irm_says_when_only_a_constant_is_invariant():
    a, b = hadamard(16)[1:3] * 1.0
    found = invariant_prediction([{"Z": a + e * b, "Y": a} for e in (0.5, 2)], "Y", "irm")
    assert "nearly constant" in found.notes[-1]


def test_the_errors_on_five_copies_are_near_the_published_ones():
    rng = np.random.default_rng(8)

    def errors(noisy_target, runs=3, **options):
        found = [invariant_prediction(five_copies(rng, noisy_target), "Y", **options).weights for _ in range(runs)]
        return ((np.array([list(each.values()) for each in found]).reshape(-1, 2, 5) - [[1], [0]]) ** 2).mean((0, 2))

    assert errors(True, method="irm", penalty=0) == pytest.approx([0.821, 0.821], abs=0.03)
    assert errors(False, 10, method="irm", penalty=0) == pytest.approx([0.0091, 0.0090], abs=0.002)
    assert (errors(True, method="irm") < [0.256, 0.333]).all()
    assert errors(True, linear=True)[0] > 0.8  # The domains act on the target.
    assert (errors(False, linear=True) < 0.0201).all()


@pytest.mark.parametrize("method", ["icp", "irm"])
def test_units_and_the_order_of_rows_do_not_matter(method):
    tables = [pl.DataFrame(each) for each in chain(np.random.default_rng(9))]
    one = pl.concat(each.with_columns(site=pl.lit(name)) for each, name in zip(tables, "ab", strict=True))
    other = one.sample(fraction=1, shuffle=True, seed=0).with_columns(
        X=pl.col("X") * 1e6 + 1e9, Y=pl.col("Y") / 1e3 + 5
    )
    plain, scaled = invariant_prediction(tables, "Y", method), invariant_prediction(other, "y", method, domain="Site")
    assert scaled.accepted == pytest.approx(plain.accepted, rel=1e-4)
    assert [scaled.weights["X"] * 1e9, scaled.weights["Z"] * 1e3] == pytest.approx(
        list(plain.weights.values()), abs=1e-3
    )


def test_labels_repeated_columns_and_a_target_without_noise_are_read():
    rng = np.random.default_rng(10)
    tables = []
    for shares in ([0.2, 0.3, 0.5], [0.6, 0.2, 0.2]):
        kind, size = rng.choice(3, 500, p=shares), rng.normal(size=500)
        columns = {"kind": np.array(["a", "b", "c"])[kind], "size": size, "twice": 2 * size, "same": np.ones(500)}
        tables.append(columns | {"Y": np.array([0.0, 5, -1])[kind]})
    found = invariant_prediction(tables, "Y")
    assert found.causes == found.inputs == ("kind",)
    assert [found.weights["kind=b"], found.weights["kind=c"]] == pytest.approx([5, -1])
    with pytest.raises(WouldaError, match=r"row 2 .* 'kind' holds 'd'. The fit knows only 'a', 'b', 'c'"):
        found.predict({"kind": ["a", "d"]})


def test_the_block_mdp_closure_keeps_the_causes_of_the_reward_and_their_causes():
    rng = np.random.default_rng(11)

    def transitions(k, e):
        s0, s1, *noise = rng.normal(size=(7, 1000)) * [[e], [e], [1], [1], [1], [1], [1]]
        later = {"next_s0": s0 / 2 + noise[0], "next_s1": s0 + noise[1], "next_s2": k * (s0 + noise[1]) + noise[2]}
        return {"s0": s0, "s1": s1, "s2": k * s1 + noise[3], "r": s1 + noise[4], **later}

    samples = ([transitions(*each) for each in [(1, 1), (2, 2), (-1, 3)]] for _ in range(30))
    found = [invariant_prediction(each, "r", "block-mdp") for each in samples]
    assert sum(each.causes == ("s0", "s1") and not each.rejected for each in found) >= 27


def test_the_closure_reads_episodes_with_or_without_next_values():
    def log(scale):
        model = SCM(
            initial={"wind": f"normal(0, {scale})", "place": f"normal(0, {scale})", "flag": "0.0"},
            equations={
                "push": "bernoulli(0.5)",
                "wind": "prev(wind) / 2 + normal(0, 1)",
                "place": "prev(wind) + push + normal(0, 1)",
                "flag": f"{scale} * place + normal(0, 1)",
                "pay": "prev(place) * push + normal(0, 1)",
            },
        )
        seen = ["prev(wind)", "prev(place)", "prev(flag)"]
        return woulda.collect(
            Problem(model, action="push", reward="pay", observe=seen, horizon=3), episodes=500, seed=scale
        )

    pooled = Log.pool(log(1), log(3))
    without = pooled.replace(pooled.table.drop(pl.selectors.starts_with("next_")))
    for each in (pooled, without):
        assert invariant_prediction(each, method="block-mdp", alpha=0.01).causes == pooled.context[:2]


def test_many_inputs_need_a_largest_size():
    rng = np.random.default_rng(12)
    tables = [each | {f"N{k}": rng.normal(size=1000) for k in range(20)} for each in chain(rng)]
    with pytest.raises(WouldaError, match=r"22 inputs have over 100,000 sets to test. .* max_size"):
        invariant_prediction(tables, "Y")
    with pytest.raises(WouldaError, match="multiplications"):
        invariant_prediction(tables, "Y", inputs=[f"N{k}" for k in range(16)])
    assert invariant_prediction(tables, "Y", max_size=2, alpha=0.001).causes == ("X",)


ROWS = {"X": np.arange(20.0), "Y": np.arange(20.0) % 7}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ROWS, {}, "comparison of domains"),
        ({"a": pl.DataFrame(ROWS)}, {}, "a table for each"),
        ({"a": ROWS, "b": {"X": [1.0], "Y": [1.0]}}, {}, "Domain 'b' has 1 rows"),
        ([ROWS, ROWS | {"W": ROWS["X"]}], {}, "Table 1: .* no column 'W'"),
        ([ROWS, ROWS | {"X": ROWS["X"] * 1e200}], {}, "Change its unit"),
        ([], {}, "a table for each domain"),
        ([ROWS, ROWS], {"domain": "X"}, "a table for each domain"),
        ([ROWS, ROWS], {"target": None}, "Name the target"),
        ([ROWS, ROWS], {"target": "W"}, "no column 'W'"),
        ([ROWS, {"Y": ROWS["Y"]}], {}, "Table 2: .* no column 'X'"),
        ([ROWS, ROWS | {"X": [np.nan] * 20}], {}, "Table 2: In row 1"),
        ([ROWS, ROWS | {"X": ["a", "b"] * 10}], {}, "numbers in one table and labels in another"),
        ([ROWS, {"X": [1.0], "Y": [1.0]}], {}, "Domain 2 has 1 rows"),
        (ROWS | {"D": [1] * 20}, {"domain": "D"}, "2 to 100 domains, not 1"),
        ([ROWS | {"Y": [1] * 20}] * 2, {}, "never varies"),
        ([ROWS | {"Y": list("abcd") * 5}] * 2, {}, "over two labels"),
        ([ROWS, ROWS], {"inputs": ["X", "Y"]}, "include the target"),
        ([ROWS, ROWS], {"method": "block-mdp"}, "next_NAME"),
        ([ROWS, ROWS], {"method": "ICP"}, "Did you mean 'icp'"),
        ([ROWS, ROWS], {"alpha": 5}, "between 0 and 1"),
        ([ROWS, ROWS], {"max_size": 0}, "max_size must be"),
        ([ROWS, ROWS], {"penalty": 5}, "has no 'penalty'"),
        ([ROWS, ROWS], {"method": "irm", "penalty": np.nan}, "penalty must be"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(WouldaError, match=message):
        invariant_prediction(data, **{"target": "Y"} | options)
