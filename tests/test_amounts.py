"""How pages write amounts of money."""

import pytest

from engine.money import Currency
from portal.web.amounts import notation
from tests.harness import usd


@pytest.mark.parametrize(
    ("code", "amount", "text"),
    [
        ("USD", "0", "$0.00"),
        ("USD", "0.00123456", "$0.001235"),
        ("USD", "0.01", "$0.01"),
        ("USD", "0.014999999", "$0.01"),
        ("USD", "0.015", "$0.02"),
        ("USD", "999.995", "$1,000.00"),
        ("USD", "-1234.5", "−$1,234.50"),
        ("JPY", "0.25", "¥0.25"),
        ("JPY", "1234.5", "¥1,235"),
    ],
)
def test_an_amount_reads_the_same_in_a_tooltip_as_in_a_table(code, amount, text):
    written = notation(Currency(code))

    assert written.money_text(usd(amount)) == written.money(usd(amount)).striptags() == text
