"""Money: integers in billionths of the deployment's currency, and their spellings."""

import re
from dataclasses import dataclass
from decimal import Context, Decimal

from engine.errors import Invalid

Nanos = int

UNIT: Nanos = 10**9
MAX_NANOS: Nanos = 2**63 - 1
EXACT = Context(prec=100)

_DECIMAL = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?")
_STRIPE_ZERO_DECIMAL = "BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF"
# Stripe wants these two in hundredths, yet charges only whole units.
_STRIPE_WHOLE_HUNDREDTHS = "ISK UGX"
_STRIPE_THREE_DECIMAL = "BHD JOD KWD OMR TND"
_STRIPE_MAX_MINOR = 99_999_999
# Stripe's smallest charge, in minor units, where it is not 50.
_STRIPE_MINIMUMS = {
    "AED": 200, "BGN": 100, "CZK": 1500, "DKK": 250, "GBP": 30, "HKD": 400, "HUF": 17500,
    "MXN": 1000, "MYR": 200, "NOK": 300, "PLN": 200, "RON": 200, "SEK": 300, "THB": 1000,
}  # fmt: skip


def ceil_div(numerator: int, denominator: int) -> int:
    """Round up, so that no measured work is free."""
    return -(-numerator // denominator)


def parse_decimal(text: str, field: str, places: int) -> Decimal:
    """Read a plain decimal string, no larger than an amount that can be stored."""
    if not _DECIMAL.fullmatch(text):
        raise Invalid(f'{field} must be a decimal string such as "12.50", with no sign', field)
    if len(text.partition(".")[2].rstrip("0")) > places:
        raise Invalid(f"{field} has more than {places} decimal places", field)
    value = Decimal(text)
    if scaled(value, 9) > MAX_NANOS:
        raise Invalid(f"{field} is too large to store", field)
    return Decimal(plain(value))


def parse_amount(text: str, field: str) -> Nanos:
    return scaled(parse_decimal(text, field, 9), 9)


def scaled(value: Decimal, places: int) -> int:
    return int(value.scaleb(places, EXACT))


def plain(value: Decimal | int) -> str:
    """No exponent and no trailing zeros."""
    return format(Decimal(value).normalize(EXACT), "f")


def format_amount(nanos: Nanos) -> str:
    """The exact amount in whole units, with at least two decimals."""
    digits = str(abs(nanos)).zfill(10)
    return f"{'-' if nanos < 0 else ''}{digits[:-9]}.{digits[-9:-7]}{digits[-7:].rstrip('0')}"


@dataclass(frozen=True, slots=True)
class Currency:
    """A currency as Stripe counts it."""

    code: str

    @property
    def minor(self) -> Nanos:
        """The worth of 1 in an amount sent to Stripe."""
        if self.code in _STRIPE_ZERO_DECIMAL.split():
            return UNIT
        return UNIT // 1000 if self.code in _STRIPE_THREE_DECIMAL.split() else UNIT // 100

    @property
    def step(self) -> Nanos:
        """Stripe charges multiples of this."""
        whole = self.minor == UNIT or self.code in _STRIPE_WHOLE_HUNDREDTHS.split()
        return UNIT if whole else UNIT // 100

    @property
    def smallest_payment(self) -> Nanos:
        return _STRIPE_MINIMUMS.get(self.code, 50) * self.step

    @property
    def largest_payment(self) -> Nanos:
        return _STRIPE_MAX_MINOR * self.minor // self.step * self.step

    def say(self, nanos: Nanos) -> str:
        return f"{format_amount(nanos)} {self.code}"

    def check_payable(self, nanos: Nanos, field: str) -> None:
        if not self.smallest_payment <= nanos <= self.largest_payment:
            low, high = format_amount(self.smallest_payment), self.say(self.largest_payment)
            raise Invalid(f"{field} must be between {low} and {high}", field)
        if nanos % self.step:
            raise Invalid(f"{field} must be a multiple of {self.say(self.step)}", field)
