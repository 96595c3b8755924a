"""The posterior behind `select_variables`, against dense formulas and exact enumeration."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import kernels_jax as kj
from kernels_jax._selection import response, sampler
from kernels_jax._selection.decision import select_groups
from kernels_jax._selection.dictionary import Dictionary, create_atoms
from kernels_jax._selection.estimator import Posterior, PosteriorEstimator
from kernels_jax._selection.posterior import compute_posterior, create_library
from kernels_jax._selection.prior import PriorState, StructurePrior
from kernels_jax._selection.pruning import prune_by_validation
from kernels_jax._selection.table import Table

seeds = st.integers(0, 2**16)


def create_table(X, y, family="gaussian", weights=None, group_index=None, required=()):
    X, Y = (np.float32(stats.zscore(a)) for a in (X, np.reshape(y, (len(X), -1))))
    weights = np.ones(len(X)) if weights is None else weights / weights.mean()
    group_index = np.arange(X.shape[1]) if group_index is None else np.array(group_index)
    return Table(X, Y, np.float32(weights), group_index, frozenset(required), family)


def select_indices(table, kernel=None):
    return sorted(select_groups(table, compute_posterior(table, kernel), 0.1))


def create_chain(table, active_count=0, seed=0):
    """Over the linear atoms of three columns, three smooth atoms, two pairs and a triple."""
    library = create_library(table, None)
    factors = [[0], [1], [2], [3], [9], [4], [0, 1], [1, 2], [0, 1, 2]]
    atoms = np.vstack([create_atoms(np.array([row])) for row in factors])
    targets = response.Response(np.float64(table.Y), np.float64(table.weights))
    dictionary = Dictionary.from_atoms(library, atoms, targets.weights)
    prior = StructurePrior(table.group_count, table.required_groups)
    return sampler.Chain(dictionary, active_count, targets, prior, 20, np.random.default_rng(seed))


def compute_dense_log_likelihood(chain, active, penalties):
    features, Y = chain.dictionary.features[list(active)], chain.statistics.targets
    covariance = np.eye(len(Y)) + features.T / penalties @ features
    squares = np.vdot(Y, np.linalg.solve(covariance, Y)) + 1e-5 * np.vdot(Y, Y)
    log_determinant = np.linalg.slogdet(covariance)[1]
    return -Y.shape[1] / 2 * (log_determinant + chain.statistics.row_count * np.log(squares))


def compute_log_prior(chain, table, active):
    state = PriorState(
        StructurePrior(table.group_count, table.required_groups), chain.dictionary.terms
    )
    for atom in active:
        state.update(atom, 1)
    return state.compute_log_probability(list(active))


@given(seed=seeds, output_count=st.integers(1, 3), active_count=st.integers(0, 9))
def test_move_ratios_match_dense_posterior(seed, output_count, active_count):
    rng = np.random.default_rng(seed)
    X, Y = rng.normal(size=(60, 3)), rng.normal(size=(60, output_count))
    table = create_table(X, Y + X[:, :1], weights=1 + rng.random(60), required=[2] * (seed % 2))
    chain, active = create_chain(table, active_count), set(range(active_count))

    def compute_log_posterior(atoms):
        likelihood = compute_dense_log_likelihood(chain, atoms, chain.penalties[0])
        return likelihood + compute_log_prior(chain, table, atoms)

    current = compute_log_posterior(active)
    assert chain.compute_log_posterior() == pytest.approx(current, abs=1e-8)
    expected = [compute_log_posterior(active ^ {atom}) - current for atom in range(9)]
    np.testing.assert_allclose(chain.compute_flip_ratios(), expected, atol=1e-8)
    for index in active:
        expected = [
            compute_log_posterior(active ^ {index, atom}) - current
            for atom in range(active_count, 9)
        ]
        actual = chain.compute_swap_ratios(index)[active_count:]
        np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.slow
def test_probabilities_match_exact_enumeration(monkeypatch):
    # With this many degrees of freedom the slab is Gaussian, so only its scale needs a sum.
    monkeypatch.setattr(sampler, "_SLAB_DEGREES", 1e7)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 3)) @ [[1, 0.9, 0], [0, 0.4, 0], [0, 0, 1]]
    table = create_table(X, 0.5 * X[:, 0] + 0.4 * X[:, 1] * X[:, 2] + rng.normal(size=30))
    chain, estimator = create_chain(table), PosteriorEstimator(3)
    subsets = [s for size in range(10) for s in itertools.combinations(range(9), size)]
    log_posteriors = [
        compute_log_prior(chain, table, subset)
        + special.logsumexp(
            sampler._LOG_SLAB_PRIOR[:25]
            + [compute_dense_log_likelihood(chain, subset, 30 / s) for s in sampler._SLAB_GRID[:25]]
        )
        for subset in subsets
    ]
    members = chain.dictionary.terms.members[chain.dictionary.terms.index]
    is_included = [np.isin(range(3), members[list(subset)]) for subset in subsets]
    expected = special.softmax(log_posteriors) @ is_included
    for _ in range(4000):
        estimator.record_state(chain, chain.run_sweep())
    assert 0.05 < expected.min() < expected.max() < 0.95
    np.testing.assert_allclose(estimator.summarise(frozenset()).probabilities, expected, atol=0.03)


@pytest.mark.parametrize(("lower", "upper"), [(-np.inf, 1), (-1, 2), (40, np.inf), (-31, -30)])
def test_truncated_normal_matches_scipy(lower, upper):
    bounds = np.full((2000, 1), float(lower)), np.full((2000, 1), float(upper))
    draws = response._draw_truncated_normal(np.random.default_rng(0), *bounds)[:, 0]
    assert stats.kstest(draws, stats.truncnorm(lower, upper).cdf).pvalue > 1e-3


@given(probabilities=st.lists(st.floats(0, 1), min_size=1, max_size=30), fdr=st.floats(0.01, 0.5))
def test_expected_false_discovery_rate_is_bounded(probabilities, fdr):
    p = np.array(probabilities)
    table = create_table(np.eye(31)[:, : len(p)], np.arange(31))
    selected = list(select_groups(table, Posterior(p, {}, 0 * p, 0 * p), fdr))
    assert np.sum(1 - p[selected]) <= fdr * len(selected) + 1e-12
    assert set(selected) <= select_groups(table, Posterior(p, {}, 0 * p, 0 * p), 1.5 * fdr)


def test_certain_groups_do_not_admit_an_improbable_one():
    p = np.array([1.0] * 20 + [0.6, 0.4])
    table = create_table(np.eye(31)[:, :22], np.arange(31))
    assert select_groups(table, Posterior(p, {}, 0 * p, 0 * p), 0.1) == set(range(21))


@pytest.mark.slow
def test_twenty_times_more_columns_than_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2000))
    y = X[:, :8].sum(1) + np.sqrt(8 / 9) * rng.normal(size=100)
    assert select_indices(create_table(X, y)) == list(range(8))


@pytest.mark.slow
def test_dense_weak_effects():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 50))
    selected = np.array(select_indices(create_table(X, X[:, :25].sum(1) + rng.normal(0, 5, 400))))
    assert np.sum(selected < 25) >= 21 and np.mean(selected >= 25) <= 0.2


NULL_TARGETS = {
    "heteroscedastic": ("gaussian", lambda rng, X: rng.normal(size=300) * np.exp(0.8 * X[:, 0])),
    "cauchy": ("gaussian", lambda rng, X: rng.standard_cauchy(300)),
    "rare class": ("binomial", lambda rng, X: rng.random(300) < 0.04),
    "overdispersed": ("poisson", lambda rng, X: rng.negative_binomial(0.5, 0.1, 300)),
    "classes": ("multinomial", lambda rng, X: np.eye(4)[rng.integers(4, size=300)]),
    "equal outputs": ("gaussian", lambda rng, X: rng.normal(size=(300, 1)).repeat(5, 1)),
}


@pytest.mark.parametrize(("family", "draw_target"), NULL_TARGETS.values(), ids=NULL_TARGETS)
def test_null_targets_select_nothing(family, draw_target):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 20))
    assert select_indices(create_table(X, 1.0 * draw_target(rng, X), family)) == []


SIGNAL_TARGETS = {
    "binomial": lambda rng, f: f > rng.logistic(size=len(f)),
    "poisson": lambda rng, f: rng.poisson(np.exp(f / 2)),
    "multinomial": lambda rng, f: np.eye(3)[
        (np.c_[f, -f, 0 * f] + rng.gumbel(size=(400, 3))).argmax(1)
    ],
    "gaussian": lambda rng, f: np.exp(f + rng.normal(size=len(f))),
}


@pytest.mark.parametrize("family", SIGNAL_TARGETS)
def test_each_family_finds_main_effect_and_pair(family):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (400, 20))
    y = SIGNAL_TARGETS[family](rng, X[:, 0] + X[:, 1] * X[:, 2])
    posterior = compute_posterior(create_table(X, 1.0 * y, family))
    assert posterior.probabilities[:3].min() > 0.99 and posterior.probabilities[3:].mean() < 0.1
    assert posterior.interactions[1, 2] > 0.99


def test_near_copies_share_their_probability():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    p = compute_posterior(create_table(X, X[:, 0] + rng.normal(size=200))).probabilities
    np.testing.assert_allclose(p[:2], 0.55, atol=0.15)


def test_uneven_weights_do_not_overstate_the_evidence():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(400, 30)), rng.normal(size=400), rng.lognormal(0, 1.5, 400)
    assert select_indices(create_table(X, y, weights=weights)) == []


def test_grouped_indicators_have_one_probability():
    rng = np.random.default_rng(0)
    levels = rng.integers(8, size=(2, 300))
    X = np.hstack([*np.eye(8)[levels], rng.normal(size=(300, 4))])
    y = np.linspace(-0.6, 0.6, 8)[levels[0]] + rng.normal(size=300)
    assert select_indices(create_table(X, y, group_index=[0] * 8 + [1] * 8 + [2, 3, 4, 5])) == [0]


@pytest.mark.parametrize(
    ("kernel", "expected"), [(kj.Linear(), [0]), (kj.Polynomial(2), [0, 1, 2, 3])]
)
def test_kernel_sets_the_function_space(kernel, expected):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (150, 6))
    X = np.vstack([X, X * [1, -1, -1, -1, -1, -1]])
    y = X[:, 0] + X[:, 1] ** 2 + X[:, 2] * X[:, 3] + 0.3 * rng.normal(size=300)
    assert select_indices(create_table(X, y), kernel) == expected


@pytest.mark.slow
def test_all_rows_are_evidence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 5))
    table = create_table(X, 0.05 * X[:, 0] + rng.normal(size=20_000))
    assert select_indices(table) == [0] and select_indices(table.sample_rows(1200)) == []


@pytest.mark.slow
def test_blocked_splits_remove_most_unrelated_drifting_series():
    counts = []
    for rng in map(np.random.default_rng, range(3)):
        X = np.c_[rng.normal(size=300), rng.normal(size=(300, 7)).cumsum(0)]
        table = create_table(X, 4 * X[:, 0] + rng.normal(size=300).cumsum())
        selected = select_groups(table, compute_posterior(table), 0.1)
        pruned = prune_by_validation(table, selected, kj.BlockedKFold(5, gap=10).split(X), None)
        assert 0 in pruned
        counts.append([len(selected) - 1, len(pruned) - 1])
    before, after = np.sum(counts, 0)
    assert after < before / 4


def test_separated_classes_select_only_their_cause():
    X = np.random.default_rng(0).integers(2, size=(120, 6))
    assert select_indices(create_table(X, X[:, 0], "binomial")) == [0]


def test_exact_sum_of_indicators_has_no_interaction():
    X = np.random.default_rng(0).integers(2, size=(120, 6))
    posterior = compute_posterior(create_table(X, X[:, 0] + X[:, 1]))
    np.testing.assert_allclose(posterior.probabilities, [1, 1, 0, 0, 0, 0], atol=0.05)
    assert posterior.interactions.get((0, 1), 0) < 0.5


@pytest.mark.slow
@given(seed=seeds, n=st.integers(1, 12), d=st.integers(1, 4), level_count=st.integers(2, 4))
@pytest.mark.parametrize("family", SIGNAL_TARGETS)
def test_tiny_discrete_tables_give_probabilities(family, seed, n, d, level_count):
    rng = np.random.default_rng(seed)
    X, y = (np.float32(rng.integers(level_count, size=(n, size))) for size in (d, 1))
    table = Table(X, y, np.ones(n, np.float32), np.arange(d), frozenset(), family)
    probabilities = compute_posterior(table).probabilities
    assert np.all((probabilities >= 0) & (probabilities <= 1))
