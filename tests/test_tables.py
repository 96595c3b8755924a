"""Text, categories, dates, identifiers and missing values: the encoder, and the estimators."""

import datetime
import decimal
import io
import pickle

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import kernels_jax as kj
from kernels_jax._tables.encoder import EncoderOptions
from kernels_jax._tuning.dataset import validate_dataset
from kernels_jax.sklearn import (
    CoefficientRegressor,
    DerivativePenaltyRegressor,
    KernelClassifier,
    KernelRidgeRegressor,
)

from .reference import assert_close

CONVERTERS = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "pyarrow": pa.table}
parametrize_libraries = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def make_frame(row_count=120, seed=0):
    """y depends on dose, site and smoker. The effects are 2, a range of 3, and 1.5."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "patient": [f"P{seed}-{index:04}" for index in range(row_count)],
            "dose": rng.normal(5, 1, row_count),
            "site": rng.choice(["east", "north", "west"], row_count),
            "smoker": rng.random(row_count) < 0.4,
            "ward": pd.Categorical(rng.choice([10, 20, 30], row_count)),
            "visit": pd.Timestamp("2021-01-01")
            + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "mass": rng.normal(70, 10, row_count),
        }
    )
    y = 2 * frame.dose + frame.site.map({"east": 1, "north": -1, "west": 2}) + 1.5 * frame.smoker
    y = y + 0.3 * rng.normal(size=row_count)
    frame.loc[::10, "mass"] = np.nan
    return frame, y.rename("response")


def encode_table(table, weights=None, **options):
    return validate_dataset(table, np.zeros(len(table)), weights, EncoderOptions(**options))


def get_kinds(table, **options):
    return [encoding.kind for encoding in encode_table(table, **options).encoder.encodings]


@parametrize_libraries
def test_libraries_give_the_same_encoding(convert):
    frame, _ = make_frame()
    frame["ward"] = frame.ward.cat.rename_categories(str)
    frame["count"] = pd.array([None, *np.arange(119) % 7], "Int64")
    frame["flag"] = pd.array([None, True, False] * 40, "boolean")
    frame["stay"] = frame.visit - frame.visit.min()
    frame["day"] = frame.visit.dt.date
    frame["local"] = frame.visit.dt.tz_localize("Asia/Tokyo")
    frame["price"] = [decimal.Decimal(index % 9) / 4 for index in range(120)]
    frame.loc[3:5, ["site", "visit", "day"]] = None
    assert get_kinds(convert(frame)) == [
        *("identifier", "number", "category", "boolean", "category", "datetime", "number"),
        *("number", "boolean", "duration", "datetime", "datetime", "number"),
    ]
    data = encode_table(frame)
    assert_close(encode_table(convert(frame)).X, data.X, 1e-12)
    assert_close(data.encoder("X", convert(frame), list(frame)), data.X, 1e-12)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(0, 10**6), st.integers(3, 6), st.integers(5, 20))
def test_encoding_matches_scikit_learn(seed, level_count, missing_count):
    rng = np.random.default_rng(seed)
    levels = rng.permutation(np.array(list("abcdef"))[np.arange(60) % level_count])
    numbers = np.where(rng.permutation(60) < missing_count, np.nan, rng.normal(size=60))
    expected = np.hstack(
        [
            OneHotEncoder(sparse_output=False).fit_transform(levels[:, None]),
            SimpleImputer(add_indicator=True).fit_transform(numbers[:, None]),
        ]
    )
    assert_close(encode_table(pd.DataFrame({"a": levels, "b": numbers})).X, expected, 1e-12)


def test_unseen_levels_get_the_frequencies_and_rare_ones_are_pooled():
    encoder = encode_table(pd.DataFrame({"a": [*"xxxxxyyyyz"]})).encoder
    encoded = encoder("X", pd.DataFrame({"a": ["new", None, "z", " y "]}), ["a"])
    assert_close(encoded, np.array([[0.5, 0.4], [0.5, 0.4], [0, 0], [0, 1]]), 1e-12)


def test_integer_codes_match_without_their_categorical_type():
    encoder = encode_table(pd.DataFrame({"a": pd.Categorical([10, 20, 30] * 2)})).encoder
    for codes in ([30, 10], [30.0, 10.0], ["30", "10"], pd.Categorical([30, 10], [30, 10])):
        assert encoder("X", pd.DataFrame({"a": codes}), ["a"]).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_datetimes_are_compared_as_instants_and_have_phases():
    times = pd.Series(pd.date_range("2020-01-01", periods=400, freq="53h", tz="Europe/Oslo"))
    data = encode_table(times.to_frame("time"))
    converted = times.dt.tz_convert("UTC").dt.as_unit("ms").to_frame("time")
    assert_close(data.encoder("X", converted, ["time"]), data.X, 1e-12)
    assert_close(data.X[:, -1], np.cos(2 * np.pi * times.dt.hour.to_numpy() / 24), 1e-9)
    assert data.X.shape[1] == 7 and encode_table(times.dt.date.to_frame("day")).X.shape[1] == 5


def test_rows_of_zero_weight_do_not_change_the_encoder():
    frame, _ = make_frame()
    padding = frame[:30].assign(site="elsewhere", dose=np.inf, mass=1e6)
    padded = encode_table(pd.concat([frame, padding]), np.arange(150) < 120).encoder
    expected = encode_table(frame).encoder
    assert padded.encodings == expected.encodings
    assert_close(padded.fill_values, expected.fill_values, 1e-12)


@pytest.mark.parametrize(
    ("label", "values", "expected"),
    [
        ("name", [f"person {index}" for index in range(100)], "identifier"),
        ("name", pd.Categorical(range(100)), "identifier"),
        ("PatientID", list(map(str, range(100))), "identifier"),
        ("subject_id", np.arange(100) // 4, "identifier"),
        ("Unnamed: 0", np.arange(100.0), "identifier"),
        ("invoice no", 7 * np.arange(100) + 1000, "identifier"),
        ("person", np.arange(100)[::-1] + 1, "identifier"),
        ("day", np.arange(100), "number"),
        ("income", 7 * np.arange(100) + 1000, "number"),
        ("amount paid", np.arange(100) + 50, "number"),
        ("postcode", [f"0{index % 5}123" for index in range(100)], "category"),
        ("class", ["1st", "2nd", "3rd", "crew"] * 25, "category"),
        ("age", ["18-25", "26-40", "41-65", "66+"] * 25, "category"),
    ],
)
def test_identifiers_are_recognised(label, values, expected):
    frame = pd.DataFrame({label: values, "x": np.linspace(0, 1, 100)})
    assert get_kinds(frame, identifier_rule="counters")[0] == expected


def test_identifier_of_copied_rows_is_recognised():
    assert get_kinds(pd.concat([make_frame()[0]] * 3))[0] == "identifier"


NUMBER_FORMATS = [
    lambda x: f"{x:.2f}".replace(".", ","),
    lambda x: f"{1000 * x:,.0f}",
    lambda x: f"{1000 * x:,.1f}".replace(",", "\N{NARROW NO-BREAK SPACE}"),
    lambda x: f"${x:.2f}",
    lambda x: f"{x:.1f} kg",
    lambda x: f"{x:.0f}%",
    lambda x: f"\N{MINUS SIGN}{x:.3f}",
    lambda x: f"({x:.2f})",
    lambda x: "unknown" if x > 4.5 else f"{x:.2f}",
    lambda x: "?" if x > 6.5 else int(x > 5),
]


@pytest.mark.parametrize("format_number", NUMBER_FORMATS)
def test_numbers_as_text_raise(format_number):
    frame, y = make_frame()
    text = frame.assign(dose=frame.dose.map(format_number)).to_csv(index=False)
    with pytest.raises(ValueError, match=r"Column 'dose' of X holds numbers as text.*row"):
        kj.select_variables(pd.read_csv(io.StringIO(text)), y)


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y %H:%M", "%d-%b-%y", "%A, %B %d, %Y", "%Y-%m", "%b %Y", "%X"],
)
def test_dates_as_text_raise(date_format):
    frame, y = make_frame()
    with pytest.raises(ValueError, match="Column 'visit' of X holds dates as text"):
        KernelRidgeRegressor().fit(frame.assign(visit=frame.visit.dt.strftime(date_format)), y)


def test_row_of_totals_raises():
    frame, y = make_frame()
    frame = frame.assign(response=y)
    totals = frame[["dose", "mass", "response"]].sum().round(1).to_frame().T
    frame = pd.concat([frame, totals], ignore_index=True)
    with pytest.raises(ValueError, match=r"last row of X is the total.*'dose'"):
        kj.select_variables(frame.drop(columns="response"), frame.response)


def test_estimator_matches_scikit_learn_on_the_encoded_table():
    (frame, y), (new, _) = make_frame(), make_frame(seed=1)
    scaler = StandardScaler().fit(frame[["dose", "mass"]].fillna(frame.mass.mean()))
    encode = lambda table: np.hstack(
        [
            scaler.transform(table[["dose", "mass"]].fillna(frame.mass.mean())),
            pd.get_dummies(table.site),
        ]
    )
    reference = KernelRidge(alpha=0.12, kernel="rbf", gamma=0.125).fit(encode(frame), y - y.mean())
    columns = ["patient", "dose", "site", "mass"]
    estimator = KernelRidgeRegressor(kj.Gaussian(2.0), 1e-3).fit(frame[columns], y)
    assert_close(estimator.predict(new[columns]), reference.predict(encode(new)) + y.mean(), 1e-8)


@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidgeRegressor(kj.Gaussian(10.0), 1e-5),
        *(
            pytest.param(estimator, marks=pytest.mark.slow)
            for estimator in (
                KernelRidgeRegressor(),
                CoefficientRegressor(kj.Gaussian(10.0)),
                DerivativePenaltyRegressor(),
                DerivativePenaltyRegressor(tau=0.003),
                KernelClassifier(kj.Linear(), 1e-3),
            )
        ),
    ],
)
def test_estimators_fit_and_store_a_mixed_table(estimator, tmp_path):
    (frame, y), (new, target) = make_frame(), make_frame(seed=1)
    if isinstance(estimator, KernelClassifier):
        y, target = (np.where(values > 11, "high", "low") for values in (y, target))
    assert estimator.fit(frame, y).score(new, target) > 0.85
    new.loc[0, "site"], new.loc[1, "dose"], new.loc[2, "visit"] = "unseen", np.nan, pd.NaT
    kj.save(tmp_path / "model.kj", estimator)
    expected = estimator.predict(new)
    assert np.isfinite(estimator.model_(new)).all()
    for restored in (kj.load(tmp_path / "model.kj"), pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_array_equal(restored.predict(pa.table(new)), expected)


def test_model_takes_rows_and_object_arrays_and_checks_types():
    frame, y = make_frame()
    model = KernelRidgeRegressor(kj.Gaussian(10.0), 1e-5).fit(frame, y).model_
    expected = model(frame)
    assert_close(model(frame.to_numpy()), expected, 1e-9)
    assert_close(model(frame.iloc[0, ::-1]), expected[0], 1e-9)
    assert_close(model(frame.drop(columns="patient")), expected, 1e-9)
    for change, message in [
        ({"dose": "1,5"}, "'dose' of X holds numbers as text"),
        ({"dose": "high"}, "'dose' of X holds text values, such as 'high', but was a number"),
        ({"dose": np.inf}, "'dose' of X holds infinity"),
        ({"site": 1}, "'site' of X holds integer values, but was a category"),
        ({"visit": 3.0}, "'visit' of X holds float values, but was a datetime"),
        ({"dose": datetime.date(2020, 1, 1)}, "'dose' of X holds datetime values"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(frame.assign(**change))


def test_missing_values_are_imputed_under_jit():
    frame, y = make_frame()
    X = frame[["dose", "mass"]].to_numpy()
    model = KernelRidgeRegressor(kj.Gaussian(10.0), 1e-5).fit(X, y).model_
    assert_close(jax.jit(model)(X), model(np.where(np.isnan(X), frame.mass.mean(), X)), 1e-8)


def test_kernel_with_a_parameter_for_each_column_names_the_widths():
    frame, y = make_frame()
    with pytest.raises(ValueError, match=r"encoded as 4.*'site': 3"):
        KernelRidgeRegressor(kj.Gaussian([1.0, 2.0])).fit(frame[["dose", "site"]], y)


@pytest.mark.parametrize(
    "fit", [kj.select_variables, KernelRidgeRegressor().fit, KernelClassifier().fit]
)
def test_y_with_another_index_or_as_text_raises(fit):
    frame, y = make_frame()
    for other in (y[::-1], y.set_axis(y.index + 1)):
        with pytest.raises(ValueError, match="index of y"):
            fit(frame, other > 11)
    with pytest.raises(ValueError, match="y holds numbers as text"):
        fit(frame, y.map(NUMBER_FORMATS[0]))
    with pytest.raises(ValueError, match=r"no variables.*'patient'"):
        fit(frame[["patient"]], y > 11)
