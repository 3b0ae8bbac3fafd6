"""`bnnkit run --data FILE` and `bnnkit predict`, on tables as people save them."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

import bnnkit as bk
from bnnkit.cli import main, table_files
from bnnkit.estimators import recipe
from tests.estimators.tables import NOISE, houses

TABLE = houses(200)[0]
TEXT = TABLE.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "houses.csv").write_text(TEXT)
    flags = ["--target", "PRICE", "--chains", "2", "--epochs", "4000", "--out", str(folder)]
    assert main(["run", "--data", str(folder / "houses.csv"), *flags]) == 0
    return folder


@pytest.fixture
def predict(folder, tmp_path):
    def command(content, *flags, name="new.csv", out="out.parquet"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files = [folder / "model.safetensors", tmp_path / name, "--out", tmp_path / out]
        return main(["predict", *map(str, files), *flags]), tmp_path / out

    return command


@pytest.fixture
def given_to_fit(tmp_path, monkeypatch):
    """Runs the command up to the fit. Gives the estimator and its data, or None if it refuses."""
    calls = []

    def fit(self, x, y):
        calls.append((self, x, y))
        raise KeyboardInterrupt

    def command(content, *flags):
        (tmp_path / "t.csv").write_text(content)
        main(["run", "--data", str(tmp_path / "t.csv"), "--out", str(tmp_path), *flags])
        return calls.pop() if calls else None

    monkeypatch.setattr("bnnkit.estimators.base.TableEstimator.fit", fit)
    return command


def test_a_file_gives_a_report_and_a_model_that_predicts_new_rows(folder, predict):
    assert json.loads((folder / "report.json").read_text())["metrics"]["rmse"] < 1.5 * NOISE
    new, truth = houses(300, seed=1)
    status, out = predict(new.to_csv(index=False), "--level", "0.5", out="out.csv")
    found = pd.read_csv(out)
    assert status == 0
    assert list(found) == [*new, "price_predicted", "price_std", "price_low", "price_high"]
    assert np.sqrt(np.mean((found["price_predicted"] - truth) ** 2)) < NOISE
    expected = bk.load(folder / "model.safetensors").predict_interval(new, 0.5)
    np.testing.assert_allclose(found[["price_low", "price_high"]].T, expected, rtol=1e-6)


GROUPED = TABLE.assign(area=TABLE["area"].map("{:,.1f}".format)).to_csv(index=False)
FORMS = {
    "byte-order mark": ("\ufeff" + TEXT, []),
    "old line ends": (TEXT.replace("\n", "\r"), []),
    "empty rows": (f"\n,,\n{HEADER}\n\n  \n{BODY},,,,,,\n\n", []),
    "empty column": (TEXT.replace("\n", ",\n"), []),
    "spaces and capitals": (f"{HEADER.upper()}\n{BODY}".replace(",", " , "), []),
    "tabs": (TEXT.replace(",", "\t"), ["--sep", "tab"]),
    "decimal commas": (GERMAN, ["--sep", "';'", "--decimal", ","]),
    "digit groups": (GROUPED, ["--thousands", ","]),
    "title": (f"Price\n\n{TEXT}", ["--header", "3"]),
    "padded title": (f"Sales,2020,,,,,\n{TEXT}", ["--header", "2"]),
    "Windows": (TEXT.replace("L0", "é").encode("cp1252"), ["--encoding", "cp1252"]),
    "UTF-16": (TEXT.encode("utf-16"), ["--encoding", "utf-16"]),
}


@pytest.mark.parametrize(("content", "flags"), FORMS.values(), ids=FORMS)
def test_each_flag_is_asked_for_and_then_gives_the_clean_result(content, flags, predict, capsys):
    expected = pd.read_parquet(predict(TEXT)[1])["price_predicted"]
    plain = [flag.strip("'") for flag in flags]
    for at in range(0, len(flags), 2):
        assert predict(content, *plain[:at])[0] == 1
        is_mark = flags[at] in ("--decimal", "--thousands")
        assert " ".join(flags[at : at + 2 - is_mark]) in capsys.readouterr().err
    status, out = predict(content, *plain)
    assert status == 0
    assert pd.read_parquet(out)["price_predicted"].equals(expected)


def test_tsv_and_parquet_go_by_their_suffix(predict):
    expected = pd.read_parquet(predict(TEXT)[1])["price_predicted"]
    out = predict(TABLE.set_index("town").to_parquet(), name="new.PARQUET", out="out.tsv")[1]
    assert pd.read_csv(out, sep="\t")["price_predicted"].equals(expected)
    out = predict(out.read_bytes(), name="again.tsv", out="out.csv")[1]
    assert pd.read_csv(out)["new_price_predicted"].equals(expected)


def test_cells_come_back_as_they_were_and_formulas_stay_text(predict):
    kept, formulas = ["007", "-1,50", "a;b\nc", "NA"], ["=1+1", "@A1", "-1+1", "+cmd|x"]
    rows = TABLE[:8].assign(**{"=name": kept + formulas})
    flags = ["--sep", ";", "--decimal", ","]
    out = predict(rows.to_csv(index=False, sep=";", decimal=","), *flags, out="out.csv")[1]
    with out.open(newline="") as file:
        found = list(csv.DictReader(file, delimiter=";"))
    assert [row["'=name"] for row in found] == kept + [f"'{cell}" for cell in formulas]
    assert "," in found[0]["price_predicted"]


def test_classes_come_back_in_the_users_terms(tmp_path, capsys):
    TABLE.assign(town=TABLE["town"].replace({"Ash": "=Ash"})).to_csv(tmp_path / "t.csv")
    flags = ["--target", "town", "--method", "map", "--epochs", "300", "--out", str(tmp_path)]
    assert main(["run", "--data", str(tmp_path / "t.csv"), *flags]) == 0
    printed = capsys.readouterr()
    assert "'Unnamed: 0' (an identifier)" in printed.err
    assert "Read as a date: 'sold'." in printed.out
    files = [tmp_path / "model.safetensors", tmp_path / "t.csv", "--out", tmp_path / "p.csv"]
    assert main(["predict", *map(str, files)]) == 0
    found = pd.read_csv(tmp_path / "p.csv")
    assert (found["town_predicted"] == found["town"]).mean() > 0.8
    np.testing.assert_allclose(found[["p(=Ash)", "p(Birch)", "p(Cedar)"]].sum(axis=1), 1, 1e-6)


@pytest.mark.parametrize(
    ("flags", "kind", "values", "said"),
    [
        (["--target", "price"], bk.BNNRegressor, None, "numbers, from"),
        (["--target", "garden"], bk.BNNClassifier, {False, True}, "2 classes"),
        (["--target", "rooms"], bk.BNNClassifier, {1, 2, 3, 4, 5, 6}, "--task numbers"),
        (["--target", "rooms", "--task", "numbers"], bk.BNNRegressor, None, "from 1 to 6"),
    ],
)
def test_it_says_how_it_took_the_target(flags, kind, values, said, given_to_fit, capsys):
    model, x, y = given_to_fit(TEXT, *flags)
    printed, usable = capsys.readouterr(), TABLE[flags[1]].notna().sum()
    assert type(model) is kind
    assert values is None or set(y) == values
    assert said in printed.out
    assert len(x) == pytest.approx(0.8 * usable, abs=2)
    assert (f"target is missing: {200 - usable} rows" in printed.err) == (usable < 200)


def test_the_flags_reach_the_fit(given_to_fit):
    flags = ["--holdout", "0", "--drop", "Town", "--categories", "rooms", "--gain", "2"]
    model, x, y = given_to_fit(GERMAN, "--target", "price", "--sep", ";", "--decimal", ",", *flags)
    assert y.tolist() == TABLE["price"].tolist()
    assert x["area"].tolist() == TABLE["area"].tolist()
    assert "town" not in x
    assert x["rooms"].dtype == "category"
    assert repr(model.prior) == repr(bk.priors.Gaussian(gain=2.0))


def test_naming_the_default_prior_changes_nothing(given_to_fit):
    model = given_to_fit(TEXT, "--target", "price", "--prior", "auto")[0]
    assert repr(model.prior) == repr(recipe.default_prior())


def test_categories_may_name_the_target_or_a_dropped_column(given_to_fit):
    flags = ["--target", "area", "--categories", "area", "town", "--drop", "town"]
    assert isinstance(given_to_fit(TEXT, *flags)[0], bk.BNNClassifier)


def test_a_class_of_one_row_is_not_held_out(given_to_fit):
    flags = ["--target", "town", "--holdout", "0.9"]
    assert "Elm" in set(given_to_fit(TEXT.replace("Ash", "Elm", 1), *flags)[2])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (TEXT, ["--target", "prise"], "Did you mean 'price'"),
        (TEXT, ["--target", "sold"], "holds dates"),
        (TEXT, ["--target", "town", "--task", "numbers"], "Row 2 of column 'town'"),
        (TEXT, ["--calibrate", "vector"], "for the named data sets"),
        (TEXT, ["--holdout", "1"], "--holdout must be"),
        (TEXT, ["--encoding", "ansii"], "is unknown"),
        (TEXT, ["--decimal", ","], "Row 2 of column 'area'"),
        ("", [], "is empty"),
        (HEADER, [], "no rows"),
        (TEXT + TEXT, [], "header again in 1 row: 202"),
        (f"{TEXT}Total,,,,,,1", [], "Row 202"),
        (f"{TEXT},,,,,,{TABLE['price'].sum()}", [], "sum of the rows above"),
        (f"{TEXT}a,1,b,True,2020-01-01,1,1,1", [], "line 202"),
        (f"{TEXT}a,1,b,True,soon,1,1", [], "Row 202 of column 'sold' has 'soon'"),
        (TEXT.replace("area", "town"), [], "Several columns are named 'town'"),
        ("dose;price\n" + "0,5;1\n1;2\n" * 9, ["--sep", ";"], "--decimal ','"),
        ("dose;price\n" + "1;1.250\n2;980\n" * 9, ["--sep", ";"], "--thousands . --decimal ,"),
        (TEXT, ["--target", "listing"], "200 values in 200 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_mistake_is_named_before_the_fit(content, flags, message, given_to_fit, capsys):
    assert given_to_fit(content, "--target", "price", *flags) is None
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_rows_that_pandas_would_mend_in_silence_are_named(given_to_fit, capsys):
    given_to_fit(f"{TEXT}a,1,b,True,2020-01-01,150", "--target", "price")
    assert "fewer fields than its header in 1 row: 202" in capsys.readouterr().err
    given_to_fit(TEXT.replace("L0-00003", '"').replace("L0-00009", '"'), "--target", "price")
    assert "quoted cell in row 5" in capsys.readouterr().err
    given_to_fit(TABLE.iloc[:, :-1].to_csv(index=False), "--target", "area")  # ends in gaps
    assert "fewer fields" not in capsys.readouterr().err


def test_a_file_past_the_limit_is_refused(given_to_fit, monkeypatch, capsys):
    monkeypatch.setattr(table_files, "MOST_ROWS", 200)
    assert given_to_fit(TEXT, "--target", "price") is not None
    assert given_to_fit(TEXT + BODY, "--target", "price") is None
    assert "over 200 rows" in capsys.readouterr().err


def test_predict_names_what_it_lacks_and_never_overwrites_its_input(predict, capsys):
    assert predict(TABLE.drop(columns="area").to_csv())[0] == 1
    assert "no column 'area'" in capsys.readouterr().err
    assert predict(TEXT, out="new.csv")[0] == 1
    assert "would overwrite" in capsys.readouterr().err
    assert predict(TABLE.assign(area=TABLE["area"].mask(TABLE.index < 3)).to_csv())[0] == 0
    assert "empty in 3 rows: 2, 3, 4" in capsys.readouterr().err
