import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnnkit.estimators import cells
from bnnkit.estimators.encoder import TableEncoder
from tests.estimators.tables import houses

TABLE = houses(60)[0]


def encoded(table):
    return TableEncoder.of(table).transform(table)


def test_the_inputs_are_those_made_by_hand():
    table = pd.DataFrame({"size": [1.0, 3.0, None, 5.0], "kind": ["a", "b", "b", "b"]})
    encoder = TableEncoder.of(table)
    assert encoder.features == ["size", "missing(size)", "kind=b"]
    z = np.sqrt(1.5)
    expected = [[-z, -0.5, -1.5], [0, -0.5, 0.5], [0, 1.5, 0.5], [z, -0.5, 0.5]]
    np.testing.assert_allclose(encoder.transform(table), expected, rtol=1e-6)
    new = pd.DataFrame({"KIND ": ["c"], "other": [0], "size": ["3"]})
    np.testing.assert_allclose(encoder.transform(new), [[0, -0.5, 0]])


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.astype(str),
        lambda t: t.astype(object),
        lambda t: t.convert_dtypes(),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: t.astype({"town": "category"}),
        lambda t: t.set_axis([7] * len(t)).astype(str),
        lambda t: t.assign(town=" " + t["town"] + "\xa0"),
        lambda t: t.assign(garden=t["garden"].map({True: "TRUE", False: "false"})),
        lambda t: t.assign(rooms=t["rooms"].astype(object).fillna("?")),
        lambda t: t.assign(area=t["area"].map("{:.6e}".format)),
        lambda t: t.assign(sold=t["sold"].dt.date),
        lambda t: t.assign(sold=t["sold"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        *(
            lambda t, form=form: t.assign(sold=t["sold"].dt.strftime(form))
            for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y")
        ),
    ],
)
def test_another_form_of_the_table_gives_the_same_inputs(change):
    other, expected = change(TABLE), encoded(TABLE)
    np.testing.assert_allclose(encoded(other), expected, atol=1e-6)
    np.testing.assert_allclose(TableEncoder.of(TABLE).transform(other), expected, atol=1e-6)


@given(st.lists(st.integers(0, 59), min_size=1, max_size=5), st.permutations(list(TABLE.columns)))
def test_a_stored_encoder_treats_a_row_alike_in_any_company(rows, columns):
    table = TABLE.assign(sold=TABLE["sold"].dt.strftime("%d/%m/%Y"))
    encoder = TableEncoder.of(table)
    stored = TableEncoder.restore(json.loads(json.dumps(encoder.record())))
    np.testing.assert_array_equal(
        stored.transform(table.iloc[rows][columns]), encoder.transform(table)[rows]
    )


def test_only_columns_that_cannot_help_are_left_out(caplog):
    rows = np.arange(60)
    remarks = ["The roof was mended last spring"] * 9 + ["It lies next to a road"] + [None] * 50
    table = TABLE.assign(
        CustomerID=rows + 500,
        year=rows + 1950,
        paid=rows * 3,
        remark=remarks,
        opinion=np.where(rows % 2, "I do not agree with it", "I agree with all of it"),
        children=np.array(["0", "1", "2", "3+"])[rows % 4],
        country="Peru",
        blank=np.nan,
        flag=np.where(rows % 2, "x", None),
    )
    assert TableEncoder.of(table).left_out == {
        "listing": "an identifier",
        "CustomerID": "an identifier",
        "remark": "free text",
        "country": "constant",
        "blank": "empty",
    }
    assert "'remark' (free text)" in caplog.text


def test_levels_that_differ_in_case_stay_apart_with_a_note(caplog):
    encoder = TableEncoder.of(pd.DataFrame({"gene": ["AA", "Aa", "aa"] * 3}))
    assert encoder.features == ["gene=AA", "gene=Aa", "gene=aa"]
    assert "count as different values" in caplog.text


def test_dates_that_were_saved_as_numbers_get_a_note(caplog):
    TableEncoder.of(pd.DataFrame({"Sale date": [45000, 45100], "salary": [45000, 45100]}))
    TableEncoder.of(pd.DataFrame({"ordered": 45000 + np.arange(20), "pay": 3000 * np.arange(20)}))
    assert [record.getMessage().split("'")[1] for record in caplog.records] == [
        "Sale date",
        "ordered",
    ]


def test_heavy_tails_do_not_squash_the_other_rows():
    values = np.r_[np.linspace(0, 1, 99), 1e6]
    assert encoded(values[:, None])[:99].std() > 0.3  # It would be 3e-6.


def test_a_date_has_the_cycles_that_the_rows_went_through():
    hours = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=400, freq="h")})
    phases = ["sin(t, week)", "cos(t, week)", "sin(t, day)", "cos(t, day)"]
    assert TableEncoder.of(hours).features == ["days(t)", *phases]
    x = encoded(hours)
    np.testing.assert_allclose(x[24:, 3:], x[:-24, 3:], atol=1e-5)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("area", "#DIV/0!", "Row 4 of column 'area' has '#DIV/0!'"),
        ("area", "1234,5", "decimal="),
        ("area", "12 m2", "not a plain number"),
        ("area", "$12", "no unit"),
        ("area", np.inf, "not finite"),
        ("sold", "soon", "Row 4 of column 'sold' has 'soon', which is not a date"),
        ("sold", "2020-02-31", "not a date"),
        ("sold", "01/02/2020", "day or the month first"),
        ("sold", "25/02/64", "century"),
        ("area", "1.234,5", "thousands='.' decimal=','"),
        ("area", "1,234", "decimal=',' or else thousands=','"),
    ],
)
def test_a_cell_that_could_be_misread_is_named(column, cell, message):
    table = TABLE.astype(str).astype(object)
    table.loc[4, column] = cell
    for use in (TableEncoder.of, TableEncoder.of(TABLE).transform):
        with pytest.raises(ValueError, match=message):
            use(table)


def test_a_year_that_may_come_first_is_refused():
    with pytest.raises(ValueError, match="may have the year first"):
        TableEncoder.of(TABLE.assign(sold=TABLE["sold"].dt.strftime("%y-%m-%d")))


def test_a_databases_last_day_is_no_date():
    text, is_open = TABLE["sold"].astype(str), TABLE.index < 3
    np.testing.assert_array_equal(
        encoded(TABLE.assign(sold=text.mask(is_open, "9999-12-31"))),
        encoded(TABLE.assign(sold=text.mask(is_open))),
    )


def test_a_time_of_day_is_its_hours_and_their_phase():
    encoder = TableEncoder.of(pd.DataFrame({"at": ["06:00", "18:00"]}))
    x = encoder.transform(pd.DataFrame({"at": ["6:00 PM", "00:00:00"]}))
    np.testing.assert_allclose(x, [[1, -2, 0], [-2, 0, 2]], atol=1e-6)
    with pytest.raises(ValueError, match="'25:00', which is not a time of day"):
        encoder.transform(pd.DataFrame({"at": ["25:00"]}))


def test_numbers_that_only_label_are_no_amounts():
    rows = np.arange(60)
    codes = {
        "store_id": rows % 3,
        "district": np.array(["01234", "90210", "10001"])[rows % 3],
        "week number": rows % 3,
        "Invoice No.": [f"C{row}" if row == 7 else str(row) for row in rows],
        "phone": [f"+1 555 01{row:02}" for row in rows],
        "ticket": [f"A/{row}" if row % 4 == 0 else str(row) for row in rows],
    }
    encoder = TableEncoder.of(pd.DataFrame(codes))
    assert [column.kind for column in encoder.columns] == ["category", "category", "number"]
    assert list(encoder.left_out) == ["Invoice No.", "phone", "ticket"]


def test_measurements_with_a_frequent_word_are_no_identifier():
    with pytest.raises(ValueError, match=r"has '<0\.5' \(19 more"):
        TableEncoder.of(pd.DataFrame({"lead": ["<0.5"] * 20 + list(map(str, range(40)))}))


def test_dates_in_two_orders_are_refused():
    with pytest.raises(ValueError, match="day first in '13/01/2020' and the month first"):
        cells.typed(pd.Series(["13/01/2020", "01/14/2020"], name="day"))


def test_a_misspelt_column_lists_the_near_names():
    with pytest.raises(ValueError, match=r"no column 'area'\. Did you mean 'aera'"):
        TableEncoder.of(TABLE).transform(TABLE.rename(columns={"area": "aera"}))


def test_a_table_past_the_limits_is_refused():
    with pytest.raises(ValueError, match=r"2,001 inputs\. The limits are"):
        TableEncoder.of(np.zeros((2, 2001)))
