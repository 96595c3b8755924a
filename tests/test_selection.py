import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

import kernels_jax as kj

from .reference import assert_close

pytestmark = pytest.mark.usefixtures("float32")


def make_table(n=100, seed=0):
    """Twenty columns, of which 0 and 1 act only jointly, and 2 by itself."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n, 20))
    return X, X[:, 0] * X[:, 1] + X[:, 2] ** 2 + 0.2 * rng.normal(size=n)


def select_indices(*args, **options):
    return kj.select_variables(*args, progress=False, **options).indices.tolist()


@pytest.mark.parametrize("name", ["additive", "two-way", "radial", "xor"])
def test_known_problems(name):
    X, y, relevant = kj.datasets.make_problem(name, n=100, d=20, seed=1)
    assert select_indices(X, y) == relevant.tolist()


@pytest.mark.slow
def test_units_offsets_and_order_do_not_matter():
    (X, y), (new, target) = make_table(), make_table(seed=1)
    change = lambda X: (X * np.logspace(-2, 4, 20) + 1.7e9)[:, ::-1]
    plain, changed = kj.select_variables(X, y), kj.select_variables(change(X), 1e9 - y)
    assert plain.indices.tolist() == [0, 1, 2] and changed.indices.tolist() == [17, 18, 19]
    assert_close(1e9 - changed.model(change(new)), plain.model(new), 0.02)
    assert np.mean((plain.model(new) - target) ** 2) < 0.05 * target.var()
    assert_close(jax.jit(plain.model)(new), plain.model(new), 1e-3)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.slow
def test_noise_selects_nothing_and_predicts_the_mean(copies):
    X, y = make_table()[0].repeat(copies, 0), make_table(seed=1)[1].repeat(copies)
    s = kj.select_variables(X, y)
    assert s.names == [] and "mean" in repr(s)
    assert_close(s.model(X), np.full(len(X), y.mean()), 1e-6)


@pytest.mark.slow
def test_all_columns_matter():
    X = make_table()[0][:, :14]
    assert select_indices(X, X.sum(1) + 0.1 * make_table(seed=1)[1]) == list(range(14))


def test_constant_and_duplicate_columns():
    X, y = make_table()
    X[:, 5], X[:, 6] = 0.1, 3 - 2 * X[:, 2]
    assert select_indices(X, y) == [0, 1, 2]
    assert select_indices(X, 0 * y) == select_indices(X[:1], y[:1]) == []


@pytest.mark.slow
def test_data_frames_match_by_name():
    X, y = make_table()
    frame = pd.DataFrame(X).add_prefix("$c")
    s = kj.select_variables(frame, y)
    assert s.names == ["$c0", "$c1", "$c2"] and "$c2" in repr(s)
    np.testing.assert_array_equal(s.model(frame.iloc[:, ::-1].assign(text="a")), s.model(X))
    with pytest.raises(ValueError, match=r"\$c1"):
        s.model(frame.drop(columns="$c1"))


@pytest.mark.slow
def test_binary_and_several_outputs():
    X, y = make_table()
    assert select_indices(X, X[:, 3] > X[:, 4]) == [3, 4]
    s = kj.select_variables(X, np.c_[y, X[:, 7] + 0.1 * y])
    assert s.indices.tolist() == [0, 1, 2, 7] and s.model(X).shape == (100, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": [9]}, [0, 1, 2, 9]),
        ({"groups": [[2, 10, 11]]}, [0, 1, 2, 10, 11]),
        ({"kernel": kj.Polynomial(2)}, [0, 1, 2]),
        ({"cv": TimeSeriesSplit(3, gap=2)}, [0, 1, 2]),
    ],
)
@pytest.mark.slow
def test_options(options, expected):
    assert select_indices(*make_table(), **options) == expected


@pytest.mark.slow
def test_fixed_number_and_frequencies():
    assert len(select_indices(*make_table(), n_selected=2)) == 2
    assert select_indices(*make_table(), n_selected=5)[:3] == [0, 1, 2]
    frequencies = kj.select_variables(*make_table(200), resamples=3).frequencies
    assert frequencies[:3].min() == 1 and frequencies[3:].mean() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["a"]}, "keep"),
        ({"groups": [[0, 1], [1]]}, "overlap"),
        ({"n_selected": 21}, "n_selected"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        select_indices(*make_table(), **options)


def test_group_with_more_columns_than_there_are_variables():
    X, y = make_table()
    one_hot = np.eye(4)[np.arange(100) % 4]
    targets = X[:, 3] + one_hot @ [0, 1, 2, -1] + 0.1 * y
    assert select_indices(np.c_[X[:, 3], one_hot], targets, groups=[range(1, 5)]) == [0, 1, 2, 3, 4]


def test_weight_scale_does_not_matter_for_discrete_data():
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(100, 3))
    y = X[:, 0] + (rng.random(100) < 0.3)
    for scale in (1e-3, 1e3):
        assert select_indices(X, y, weights=np.full(100, scale)) == [0]
