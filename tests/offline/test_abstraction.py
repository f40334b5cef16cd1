import itertools

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon

from woulda import SCM, Abstraction, WouldaError
from woulda.offline.abstraction import search

LUNG = SCM(equations={"S": "bernoulli(0.2)", "T": "bernoulli(0.8 * S)", "C": "bernoulli(0.1 + 0.3 * T)"})
FINE = SCM(
    constants={"tar": [[0.6, 0.3, 0.1], [0.55, 0.25, 0.2], [0.1, 0.4, 0.5], [0.1, 0.4, 0.5]]},
    equations={
        "S": "categorical([0.25, 0.25, 0.25, 0.25])",
        "T": "categorical(tar[S])",
        "C": "bernoulli([0.3, 0.3, 0.6][T])",
    },
)
COARSE = SCM(
    equations={
        "S": "categorical([0.25, 0.25, 0.5])",
        "T": "bernoulli([0.1, 0.2, 0.5][S])",
        "C": "bernoulli(0.3 + 0.3 * T)",
    }
)
MIXING = np.array([[1, 0.5, 0], [-1, 1, 0.5], [0.5, 0, 1]])


def without_tar(cancer, smoking=0.2):
    return SCM(equations={"S": f"bernoulli({smoking})", "C": f"bernoulli({cancer})"})


def test_dropping_tar_has_the_known_errors():
    exact, blind = Abstraction(LUNG, without_tar("0.1 + 0.24 * S")), Abstraction(LUNG, without_tar(0.148))
    assert (exact.error, exact.is_exact) == (0, True)
    assert (blind.errors, blind.is_exact) == ({(("S",), ("C",)): pytest.approx(0.159741, abs=1e-6)}, False)


def test_an_error_of_zero_says_nothing_of_the_law_under_no_intervention():
    other = without_tar("0.1 + 0.24 * S", smoking=0.5)
    assert (Abstraction(LUNG, other).error, Abstraction(LUNG, other).is_exact) == (0, False)
    assert Abstraction(LUNG, other, pairs=[([], "S")]).error == pytest.approx(jensenshannon([0.8, 0.2], [0.5, 0.5]))


def test_causes_that_act_only_together_are_set_together():
    coins = {"A": "bernoulli(0.5)", "B": "bernoulli(0.5)"}
    found = Abstraction(SCM(equations=coins | {"Y": "A ^ B"}), SCM(equations=coins | {"Y": "bernoulli(0.5)"}))
    assert [error > 0 for error in found.errors.values()] == [False, False, True]


@pytest.mark.parametrize("seed", range(3))
def test_the_error_is_that_of_the_models_own_queries(seed):
    rng = np.random.default_rng(seed)

    def draw(values, *parents):
        table = rng.dirichlet(np.ones(values), [size for _, size in parents]).tolist()
        return f"categorical({table}{''.join(f'[{name}]' for name, _ in parents)})"

    equations = {"A": draw(2, ("U", 2)), "B": draw(3, ("A", 2)), "M": draw(2, ("B", 3))}
    base = SCM(noise={"U": draw(2)}, equations=equations | {"Y": draw(3, ("M", 2), ("U", 2), ("A", 2))})
    abstract = SCM(equations={"X": draw(3), "Y": draw(2, ("X", 3))})
    maps = {"X": lambda b, a: min(a + b, 2), "Y": {0: 1, 1: 0, 2: 1}}
    distances = []
    for a, b in itertools.product(range(2), range(3)):
        law = base.query(f"P(Y | do(A={a}, B={b}))").value
        image = abstract.query(f"P(Y | do(X={maps['X'](b, a)}))").value
        distances.append(jensenshannon([law[1], law[0] + law[2]], [image[0], image[1]]))
    assert Abstraction(base, abstract, {"X": ["B", "A"]}, maps).error == pytest.approx(max(distances))


@pytest.mark.parametrize("numbers", [100, 2**20])
def test_the_search_finds_the_one_exact_map(numbers, monkeypatch):
    monkeypatch.setattr(search, "_NUMBERS", numbers)
    found = Abstraction.search(FINE, COARSE)
    assert [list(each.values()) for each in found.values.values()] == [[0, 1, 2, 2], [0, 0, 1], [0, 1]]
    assert (found.error, found.ties, found.is_exact) == (0, 0, True)
    assert Abstraction(FINE, COARSE, values=found.values).error == 0


def test_the_next_best_of_all_maps_has_the_known_error():
    sizes = {"S": (4, 3), "T": (3, 2), "C": (2, 2)}
    onto = [[each for each in itertools.product(range(k), repeat=n) if len({*each}) == k] for n, k in sizes.values()]
    maps = [dict(zip(sizes, each, strict=True)) for each in itertools.product(*onto)]
    errors = [Abstraction(FINE, COARSE, values=each).error for each in maps]
    assert (len(errors), sorted(errors)[:2]) == (432, pytest.approx([0, 0.099832], abs=1e-6))
    swapped = [error for each, error in zip(maps, errors, strict=True) if each["C"] == (1, 0)]
    found = Abstraction.search(FINE, COARSE, values={"C": [1, 0]})
    assert (found.error, found.ties + 1) == (min(swapped), np.isclose(swapped, min(swapped)).sum())


def test_labels_are_mapped_and_ties_are_counted():
    mirrored = SCM(equations={"S": "'yes' if bernoulli(0.5) else 'no'", "C": "bernoulli(0.9 if S == 'yes' else 0.1)"})
    found = Abstraction.search(without_tar("0.1 + 0.8 * S"), mirrored)
    assert found.ties == 1
    assert Abstraction(without_tar("0.1 + 0.8 * S"), mirrored, values={"S": ["no", "yes"]}).error == 0
    assert "error 0, as have 1 more" in str(found)


def test_a_search_that_would_take_hours_is_refused():
    def independent(count, values):
        return SCM(equations={f"V{k}": f"categorical({[1 / values] * values})" for k in range(count)})

    with pytest.raises(WouldaError, match="V0 has over 1,000,000 maps"):
        Abstraction.search(independent(1, 32), independent(1, 4))
    with pytest.raises(WouldaError, match=r"would score over .* Give the `values`"):
        Abstraction.search(independent(4, 8), independent(4, 2))
    with pytest.raises(WouldaError, match="is_exact would compare"):
        assert Abstraction(independent(13, 2), independent(13, 2)).is_exact


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "base value 3 has no image among the values of S"),
        ({"values": {"S": [0, 1, 2]}}, "needs an image for each"),
        ({"values": {"S": {0: 0, 1: 1, 2: 2}}}, "base value 3 has no image"),
        ({"values": {"S": [0, 1, 1, 1]}}, "no base value has the image S = 2"),
        ({"values": {"S": lambda: 0}}, "the function of S raised TypeError"),
        ({"values": {"Q": [0]}}, "`values` names 'Q'"),
        ({"values": [0, 1]}, "must be a dict"),
        ({"variables": {"S": "Smoke"}}, "S stands for 'Smoke'"),
        ({"variables": {"C": "T"}}, "base variables of its own"),
        ({"pairs": ["ST"]}, "`pairs` lists"),
        ({"pairs": [("S", "S")]}, "`pairs` lists"),
        ({"base": COARSE, "abstract": FINE}, "Give the detailed model first"),
        ({"base": "linear-pair", "abstract": "linear-pair"}, "finite models"),
        ({"base": "inventory"}, "sequential"),
        ({"base": LUNG.abduct("C=1")}, "holds evidence"),
        ({"base": 3}, "not a model"),
    ],
)
def test_a_bad_map_is_refused(changes, message):
    with pytest.raises(WouldaError, match=message):
        Abstraction(**{"base": FINE, "abstract": COARSE} | changes)


def latents(noise, target=None, setting=lambda own, noise: 0.5 * noise):
    """A chain, one of whose variables may be set from what it would have been and its noise."""
    found = np.zeros(noise.shape)
    for place, own in enumerate(noise):
        found[place] = found[place - 1] + own
        if place == target:
            found[place] = setting(found[place], own)
    return found


def mixed(values, mixing=MIXING):
    return {f"X{place}": column for place, column in enumerate(mixing @ values)}


def worst_correlation(found, values, table):
    return min(abs(np.corrcoef(*pair)[0, 1]) for pair in zip(values, found.transform(table), strict=True))


def test_exact_moments_give_the_latent_causes_up_to_scale_in_any_order_and_from_more_columns():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    noise = np.linalg.qr(noise - noise.mean(axis=0))[0].T
    mixing = np.vstack([MIXING, [1e6, 2e6, 0], [0, 0, 0]])
    observed = mixed(latents(noise), mixing)
    found = Abstraction.latent_causes(observed, [mixed(latents(noise, k), mixing) for k in (2, 0, 1)])
    assert found.order == ("Z1", "Z2", "Z0")
    assert worst_correlation(found, latents(noise)[[2, 0, 1]], observed) == pytest.approx(1, abs=1e-9)
    assert abs(found.weights) == pytest.approx(np.array([[0, 0, 2 / 3], [0, 0, 0], [0, 1 / 2, 0]]) ** 0.5, abs=1e-6)


@pytest.mark.parametrize(("rows", "correlation", "orders"), [(1000, 0.995, 20), (10_000, 0.999, 20)])
def test_samples_give_them_nearly(rows, correlation, orders):
    rng, worst, right = np.random.default_rng(1), [], 0
    for _ in range(20):
        values, *changed = (latents(rng.normal(size=(3, rows)), k) for k in (None, 0, 1, 2))
        found = Abstraction.latent_causes(mixed(values), list(map(mixed, changed)))
        worst.append(worst_correlation(found, values, mixed(values)))
        right += found.order == ("Z0", "Z1", "Z2")
    assert np.mean(worst) >= correlation and right >= orders


def test_a_long_chain_is_recovered_in_order():
    rng = np.random.default_rng(5)
    mixing = rng.normal(size=(10, 10))
    for _ in range(3):
        values, *changed = (latents(rng.normal(size=(10, 3000)), k) for k in (None, *range(10)))
        found = Abstraction.latent_causes(mixed(values, mixing), [mixed(each, mixing) for each in changed])
        assert found.order == tuple(f"Z{k}" for k in range(10))
        assert worst_correlation(found, values, mixed(values, mixing)) > 0.99


def test_interventions_that_only_scale_the_noise_give_the_noise():
    rng = np.random.default_rng(2)
    noise = rng.normal(size=(3, 10_000))
    scaled = [mixed(latents(rng.normal(size=noise.shape), k, lambda own, noise: own - noise / 2)) for k in range(3)]
    found = Abstraction.latent_causes(mixed(latents(noise)), scaled)
    assert worst_correlation(found, noise, mixed(latents(noise))) > 0.99


@pytest.mark.parametrize(
    ("targets", "setting", "message"),
    [
        ((0, 1, 2), lambda own, noise: own + 2, "only shift a mean"),
        ((0, 1, 1), lambda own, noise: noise / 2, "repeat another's target"),
        ((0, 1, 2), lambda own, noise: 0 * noise, "In intervention 0, some mixture never varies"),
        ((0, 1), lambda own, noise: noise / 2, "vary in 3 directions, but there are 2"),
        ((), None, "a table for each latent cause"),
    ],
)
def test_interventions_that_cannot_show_the_latent_causes_are_refused(targets, setting, message):
    rng = np.random.default_rng(3)
    observed, *changed = (mixed(latents(rng.normal(size=(3, 5000)), k, setting)) for k in (None, *targets))
    with pytest.raises(WouldaError, match=message):
        Abstraction.latent_causes(observed, changed)


def test_an_intervention_on_two_latent_causes_is_refused():
    rng = np.random.default_rng(4)
    scales = [[1, 1, 1], [0.5, 0.5, 1], [1, 0.5, 0.5], [0.5, 1, 0.5]]
    observed, *changed = (mixed(rng.normal(size=(3, 5000)) * np.array(each)[:, None]) for each in scales)
    with pytest.raises(WouldaError, match="more than one latent cause"):
        Abstraction.latent_causes(observed, changed)
