import math
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from psrpc.data.cells import Cells
from psrpc.data.values import AMBIGUOUS, COMMA, DAY_FIRST, EITHER, MISSING, MONTH_FIRST, POINT


def survey(words, **spelling):
    return replace(Cells.of(words), **spelling).survey(0)


def test_numbers_agree_with_python():
    r = random.Random(0)
    words = [str(r.randrange(10 ** r.randrange(1, 25))).zfill(r.randrange(9)) for _ in range(3000)]
    for form in ("{!r}", "{:+.3f}", "{:.18e}", "{:G}"):
        words += [form.format(r.uniform(-1, 1) * 10 ** r.uniform(-40, 40)) for _ in range(1000)]
    np.testing.assert_allclose(survey(words).numbers, list(map(float, words)), rtol=1e-14)


def test_only_digits_pass_for_digits():
    words = [f"{'1' * n}{chr(c)}{'2' * 4}" for c in range(33, 127) for n in (1, 3)]
    words = [word for word in words if word.strip("12") not in set("03456789.") | {""}]
    assert np.isnan(survey(words).numbers).all()


@pytest.mark.parametrize(
    ("word", "mark", "value"),
    [
        ("-$1,234.50", POINT, -1234.5),
        ("(12)", POINT, -12),
        ("1,234.5-", POINT, -1234.5),
        ("45 %", POINT, 0.45),
        ("1\u00a0234,5 €", COMMA, 1234.5),
        ("1.234", COMMA, 1234),
        ("\u22123", POINT, -3),
        ("\uff11\uff12", POINT, 12),
        ("1,5", EITHER, 1.5),
        ("1,234", EITHER, AMBIGUOUS),
        *(
            (word, POINT, math.nan)
            for word in ["1,5", "1.2.3", "1e", "-", "inf", "0x10", "1 2", "12kg", "--1", "-1-", "1-2"]
        ),
    ],
)
def test_numbers_as_spreadsheets_show_them(word, mark, value):
    np.testing.assert_equal(survey([word], mark=mark).numbers[0], value)


@pytest.mark.parametrize(
    ("form", "order"),
    [
        ("%Y-%m-%dT%H:%M:%SZ", EITHER),
        ("%Y/%m/%d %H:%M:%S.%f", EITHER),
        ("%d.%m.%Y %H:%M", EITHER),
        ("%d-%b-%y", EITHER),
        ("%B %d, %Y", EITHER),
        ("%d/%m/%Y", DAY_FIRST),
        ("%m/%d/%y %I:%M:%S %p", MONTH_FIRST),
    ],
)
def test_dates_agree_with_python(form, order):
    r = random.Random(0)
    words = [
        (datetime(1970, 1, 1) + timedelta(seconds=r.randrange(2**31))).strftime(form) for _ in range(300)
    ]
    expected = [datetime.strptime(word, form).replace(tzinfo=UTC).timestamp() for word in words]
    assert survey(words, order=order).dates.tolist() == expected


@pytest.mark.parametrize(
    "words",
    [
        ["7", "07", "7.0", "+7", " 7 ", "\uff17"],
        ["New York City", "NEW YORK CITY", "new\u00a0york city "],
        ["São", "Sa\u0303o"],
        ["10000000000", "1e+10"],
    ],
)
def test_spellings_of_a_value_are_one_category(words):
    assert len(set(survey(words).categories)) == 1


def test_different_values_are_different_categories():
    words = [f"{prefix}{i}" for i in range(3000) for prefix in ("", "-", "1e", "a", "abcdefgh", "9" * 17)]
    words += ["abcdefgh12345678", "12345678abcdefgh", "@", "`", "[", "{", "none"]
    assert len(set(survey(words).categories) - {MISSING}) == len(words) - 1  # -0 is 0.


def test_a_category_does_not_depend_on_its_neighbours():
    words = ["abcdefghijklmnopq"[:n] for n in range(18)]
    assert survey(words).categories.tolist() == [survey([word]).categories[0] for word in words]


def test_spellings_of_no_value():
    assert set(survey(["", " ", "?", "NA", "n/a", "NaN", "NULL", "\\N", "#DIV/0!"]).categories) == {MISSING}
