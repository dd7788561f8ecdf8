"""Changes to the price book. Each returns once a change that starts at once is in force."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from engine.core.database import Tx
from engine.core.models.prices import ExchangeRate, Meter, Price
from engine.core.periods import utcnow
from engine.core.validation import check_name
from engine.pricing import changes
from portal.actions.actor import Actor
lazy from engine.pricing import catalogue


def add_price(
    actor: Actor,
    provider: str,
    model: str,
    per_million: Mapping[str, str],
    start: datetime | None,
    *,
    flat: bool = False,
) -> datetime:
    provider, model = check_name(provider, "provider"), check_name(model, "model")
    rates = ", ".join(f"{kind} {rate}" for kind, rate in per_million.items())
    return _add(
        actor,
        "price",
        f"{provider} {model}: {rates} per million{', flat' if flat else ''}",
        lambda tx: changes.add_price(tx, provider, model, per_million, start, flat=flat),
    )


def add_same_as(
    actor: Actor, provider: str, model: str, same_as: tuple[str, str], start: datetime | None
) -> datetime:
    provider, model = check_name(provider, "provider"), check_name(model, "model")
    other = check_name(same_as[0], "same_as_provider"), check_name(same_as[1], "same_as_model")
    return _add(
        actor,
        "price",
        f"{provider} {model}: the same as {other[0]} {other[1]}",
        lambda tx: changes.add_same_as(tx, provider, model, other, start),
    )


def add_meter(actor: Actor, event_type: str, unit_price: str, start: datetime | None) -> datetime:
    event_type = check_name(event_type, "event_type")
    return _add(
        actor,
        "meter",
        f"{event_type}: {unit_price} a unit",
        lambda tx: changes.add_meter(tx, event_type, unit_price, start),
    )


def add_exchange_rate(actor: Actor, per_usd: str, start: datetime | None) -> datetime:
    return _add(
        actor,
        "exchange rate",
        f"{per_usd} for one US dollar",
        lambda tx: changes.add_exchange_rate(tx, per_usd, start),
    )


def withdraw(actor: Actor, table: str, number: int) -> None:
    with actor.within(None) as tx:
        match row := changes.withdraw(tx, table, number):
            case Price():
                what = f"{row.provider} {row.model}"
            case Meter():
                what = f"The meter {row.event_type} at {row.unit_price}"
            case ExchangeRate():
                what = f"The exchange rate {row.per_usd}"
            case None:
                return
        when = _moment(row.effective_from)
        actor.record(tx, "price withdrawn", detail=f"{what}, which was to start on {when}")


def _moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%d %b %Y, %H:%M} UTC".lstrip("0")


def sync_catalogue(actor: Actor, *, apply: bool) -> list[changes.Change]:
    with actor.within(None) as tx:
        found = changes.sync_catalogue(tx, catalogue.entries(), apply=apply)
        if found and apply:
            actor.record(tx, "catalogue synced", detail=f"{len(found)} models")
    if found and apply:
        changes.wait_until_in_force(utcnow() + changes.SYNC_LEAD)
    return found


def _add(actor: Actor, what: str, detail: str, add: Callable[[Tx], datetime]) -> datetime:
    with actor.within(None) as tx:
        start = add(tx)
        actor.record(tx, f"{what} added", detail=f"{detail}, from {_moment(start)}")
    changes.wait_until_in_force(start)
    return start
