"""Reads the filters of the usage and ledger pages from the address."""

from dataclasses import replace
from datetime import date

from flask import request

from engine.core.database import Tx
from engine.core.periods import DAY, month_of, next_month, parse_month, previous_month
from engine.errors import Invalid, NotFound
from engine.invoicing import invoices
from engine.reporting import model_names, summary
from engine.reporting.filters import NO_USER, Claim, Filter
from engine.reporting.model_names import ModelNames
from portal import form_values
from portal.context import price_book
from portal.web.access import Access, asked

NAMES = (
    *("from", "to", "model", "meter", "user", "no_user", "tag", "estimated", "late", "event_id"),
    *("invoice", "line"),
)


def names_of(tx: Tx, access: Access) -> ModelNames:
    return model_names.of_tenant(tx, price_book(tx), access.tenant)


def presets(today: date) -> list[tuple[str, date | None, date | None]]:
    """Each preset's name, first day and last day."""
    month = month_of(today)
    return [
        ("Today", today, today),
        *((f"{days} days", today - (days - 1) * DAY, today) for days in (7, 30, 90)),
        ("This month", month, today),
        ("Last month", previous_month(month), month - DAY),
        ("All time", None, None),
    ]


def read(tx: Tx, access: Access, names: ModelNames) -> Filter:
    if period := asked("invoice"):
        return _invoice_line(tx, access, parse_month(period, "invoice"))
    start, end = _dates()
    exact = Filter(
        start,
        end,
        user=_as_typed("user") or (NO_USER if _flag("no_user") else None),
        tag=_as_typed("tag"),
        estimated=_flag("estimated"),
        late=_flag("late"),
        event_id=_as_typed("event_id"),
    )
    exact = names.narrow(tx, exact, asked("model"), asked("meter"))
    # A pasted id often brings a space along. It counts only if a row has it too.
    user = asked("user") or exact.user
    trimmed = replace(exact, user=user, tag=asked("tag"), event_id=asked("event_id"))
    return exact if exact == trimmed or summary.totals(tx, access.tenant, exact).count else trimmed


def _dates() -> tuple[date | None, date | None]:
    texts = {name: asked(name) for name in ("from", "to")}
    start, end = (form_values.day(text, name) if text else None for name, text in texts.items())
    if start and end and start > end:
        raise Invalid("the first date is after the last", "from")
    return start, end


def _flag(name: str) -> bool | None:
    text = (asked(name) or "").lower()
    if text not in ("", "yes", "true", "1", "on", "no", "false", "0", "off"):
        raise Invalid(f"{name} must be yes or no", name)
    return text in ("yes", "true", "1", "on") if text else None


def _as_typed(name: str) -> str | None:
    """Ids are compared exactly, spaces and all."""
    return request.args[name] if asked(name) else None


def _invoice_line(tx: Tx, access: Access, period: date) -> Filter:
    previous = None
    for invoice in invoices.of_tenant(tx, access.key):
        for number, line in enumerate(invoice.read_lines() if invoice.period == period else (), 1):
            if str(number) == asked("line") and not line.correction_id:
                late = previous is not None and line.month <= previous.period
                after = previous.cutoff if previous and late else 0
                return Filter(
                    start=line.month,
                    end=next_month(line.month) - DAY,
                    items=(line.item,),
                    metered=line.metered,
                    late=late or None,
                    postpaid=True,
                    claim=Claim(after, invoice.cutoff, line.unit_price, line.count, line.amount),
                )
        previous = invoice
    raise NotFound("there is no such invoice line")
