"""The file that `move-in` reads: one tenant to a row, with the importer's tolerance for spreadsheets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from babel.numbers import get_currency_symbol

from engine.errors import Invalid
from engine.money import Currency, Nanos, parse_amount, plain
from portal.importer.columns import Columns
from portal.importer.numbers import Numbers
from portal.importer.options import BadRow, Options, Unclear, quote
from portal.importer.rows import cell_id
from portal.importer.source import Record, open_file, open_source

MAX_ROWS = 100_000


@dataclass(frozen=True, slots=True)
class Arrival:
    """A tenant as the file has it. What the file leaves out is None."""

    line: int
    id: str
    name: str
    email: str | None
    timezone: str
    postpaid: bool
    rate_card: str | None
    stripe_customer: str | None
    balance: Nanos


class _TenantColumns(Columns):
    SPELLINGS: ClassVar = {
        "id": "tenant tenant_id",
        "name": "",
        "email": "email_address",
        "timezone": "",
        "billing": "",
        "rate_card": "",
        "stripe_customer": "stripe_customer_id",
        "balance": "opening_balance",
    }
    KEY, EXAMPLE = "id", "id,name,email,balance"

    def require(self, fields: Sequence[str]) -> None:
        if missing := [name for name in ("id", "name") if name not in fields]:
            raise Unclear(
                f"there is no {missing[0]} column: add one, or give --map 'COLUMN={missing[0]}'"
            )


def read(
    path: Path, options: Options, currency: Currency
) -> tuple[list[Arrival], list[tuple[int, str]]]:
    """The rows that can be read, and the line and fault of each that cannot."""
    numbers, arrivals, faults = Numbers(options.decimal_mark), [], []
    with open_file(path, options.encoding) as file:
        source = open_source(file, _TenantColumns(options))
        # The first reading only learns the decimal mark from the balances that allow just one.
        for settled in (False, True):
            for count, record in enumerate(source):
                if count == MAX_ROWS:
                    raise Invalid(f"a file may have at most {MAX_ROWS:,} tenants; split it")
                try:
                    arrival = _arrival(record, numbers, currency)
                except Invalid as problem:
                    faults += [(record.line, problem.detail)] * settled
                else:
                    arrivals += [arrival] * settled
            numbers.settle()
    return arrivals, faults


def _arrival(record: Record, numbers: Numbers, currency: Currency) -> Arrival:
    if record.fault:
        raise BadRow(record.fault)
    given = zip(record.fields, record.cells, strict=True)
    cells = {
        field: text for field, cell in given if cell is not None and (text := str(cell).strip())
    }
    balance = _balance(cells.get("balance", "0"), numbers, currency)
    for field in ("id", "name"):
        if field not in cells:
            raise BadRow(f"{field} is empty")
    billing = "".join(filter(str.isalpha, cells.get("billing", "prepaid").lower()))
    if billing not in ("prepaid", "postpaid"):
        raise BadRow(f"billing {quote(cells['billing'])} must be prepaid or postpaid")
    return Arrival(
        record.line,
        cell_id(cells["id"], "id"),
        cells["name"],
        cells.get("email"),
        cells.get("timezone", "UTC"),
        billing == "postpaid",
        cells.get("rate_card"),
        cells.get("stripe_customer"),
        balance,
    )


def _balance(text: str, numbers: Numbers, currency: Currency) -> Nanos:
    """A spreadsheet may add the currency's code or its symbol, but no other."""
    bare = text
    for mark in (currency.code, get_currency_symbol(currency.code, "en_US")):
        bare = bare.upper().removeprefix(mark.upper()).removesuffix(mark.upper()).strip()
    if (value := numbers.read_decimal(bare, "balance")) is None:
        raise BadRow(f"balance {quote(text)} is not an amount of 0 or more in {currency.code}")
    return parse_amount(plain(value), "balance")
