"""What apps send. These types validate requests and generate the API reference."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from engine.core.validation import Name, decode
from engine.errors import Invalid
from engine.usage import tiers
from engine.usage.counts import MAX_COUNT, TOOLS, Counts, tool_kind
from engine.usage.fields import shown
from engine.usage.reader import read_usage

MAX_AGE = timedelta(days=400)
MAX_LEAD = timedelta(minutes=5)
MAX_BATCH = 1000

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Moment = Annotated[datetime, Meta(tz=True)]
TenantId = Annotated[Name, Meta(description="The operator's id of the customer.")]
EventId = Annotated[Name, Meta(description="Your id for the work. It is charged at most once.")]
OccurredAt = Annotated[Moment | None, Meta(description="From 400 days back to 5 minutes ahead.")]
User = Annotated[Name | None, Meta(description="The end user, for reports and budgets.")]
Tags = Annotated[tuple[Name, ...], Meta(max_length=20)] | None
Tier = Annotated[Name | None, Meta(description=f"One of {', '.join(tiers.NAMES)}.")]
Tools = Annotated[
    Annotated[dict[Name, Count], Meta(max_length=20)] | None,
    Meta(description=f"Billable calls that the usage does not count: {', '.join(TOOLS)}."),
]


class Request(Struct, forbid_unknown_fields=True):
    pass


class Tokens(Request):
    """Disjoint token counts."""

    input: Count = 0
    cache_read: Count = 0
    cache_write: Count = 0
    output: Count = 0


class Turn(Request):
    """A completed call to a model. With neither `usage` nor `tokens`, it is estimated."""

    tenant: TenantId
    event_id: EventId
    provider: Name
    model: Name
    usage: Annotated[
        Raw,
        Meta(
            description="The provider's or framework's own usage object, untouched.",
            extra_json_schema={"type": ["object", "null"]},
        ),
    ] = msgspec.field(default_factory=Raw)
    tokens: Tokens | None = None
    tools: Tools = None
    occurred_at: OccurredAt = None
    service_tier: Tier = None
    user: User = None
    tags: Tags = None
    prompt_bytes: Annotated[Count | None, Meta(description="Sizes an estimate's input.")] = None
    completion_bytes: Annotated[Count | None, Meta(description="Sizes its output.")] = None


class Event(Request):
    """Other metered work, such as pages or jobs."""

    tenant: TenantId
    event_id: EventId
    event_type: Annotated[Name, Meta(description="The name of a meter.")]
    units: Annotated[int, Meta(ge=1, le=MAX_COUNT)]
    occurred_at: OccurredAt = None
    user: User = None
    tags: Tags = None


class HoldRequest(Request):
    """Reserves the most that a call can cost, before the provider is called."""

    tenant: TenantId
    event_id: EventId
    provider: Name
    model: Name
    max_input_tokens: Count
    max_output_tokens: Count
    ttl_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 900
    service_tier: Tier = None
    user: User = None
    attempt: Annotated[Name | None, Meta(description="Repeating it replays the 201.")] = None


class Release(Request):
    """Gives up a hold whose call was never made, or was rejected."""

    tenant: TenantId
    event_id: EventId
    attempt: Annotated[Name | None, Meta(description="Release only this attempt's hold.")] = None


class Report(Struct, gc=False):
    """A turn or meter event as the debit takes it. `item` is the model or the meter."""

    tenant: str
    event_id: str
    item: str
    occurred_at: datetime
    user: str | None
    tags: tuple[str, ...] | None
    units: int | None = None
    provider: str | None = None
    counts: Counts | None = None
    tier: str | None = None
    prompt_bytes: int | None = None
    completion_bytes: int | None = None
    # Calls by the kind that they are charged as.
    tools: dict[str, int] | None = None
    # The names of what the turn counts and is not charged for.
    uncharged: tuple[str, ...] = ()
    # Why its usage cannot be read. The debit refuses it, and so support can see that it came.
    unreadable: str | None = None


type Item = Report | HoldRequest | Release


def _tags(tags: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return tuple(dict.fromkeys(tags)) if tags else None


def parse_turn(body: bytes | Raw, now: datetime) -> Report:
    turn = decode(body, Turn)
    provider = turn.provider.strip().lower()
    report = Report(
        turn.tenant,
        turn.event_id,
        turn.model.strip(),
        turn.occurred_at or now,
        turn.user,
        _tags(turn.tags),
        None,
        provider,
        None,
        None if turn.service_tier is None else tiers.parse(turn.service_tier),
        turn.prompt_bytes,
        turn.completion_bytes,
    )
    if (tokens := turn.tokens) is not None:
        if turn.usage and bytes(turn.usage) != b"null":
            raise Invalid("give usage or tokens, not both", "tokens")
        if tokens.input or tokens.output or tokens.cache_read or tokens.cache_write:
            report.counts = Counts(
                tokens.input, tokens.cache_read, tokens.cache_write, tokens.output
            )
    elif turn.usage:
        try:
            reading = read_usage(turn.usage, provider, report.item)
        except Invalid as problem:
            report.unreadable = problem.detail
        else:
            # A tier inside the usage is the one that the provider served, so it outranks the turn's.
            report.counts, report.tier = reading.counts, reading.tier or report.tier
            if reading.uncharged:
                report.uncharged = tuple(f"usage.{name}" for name in reading.uncharged)
    # A cost that the provider reports includes its tools.
    if turn.tools and not (report.counts and report.counts.reported_usd):
        _add_tools(turn.tools, report)
    return report


def _add_tools(tools: dict[str, int], report: Report) -> None:
    report.tools = {}
    for name, calls in tools.items():
        if calls and (kind := tool_kind(name)):
            report.tools[kind] = report.tools.get(kind, 0) + calls
        elif calls:
            report.uncharged += (shown(f"tools.{name}"),)


def parse_event(body: bytes | Raw, now: datetime) -> Report:
    event = decode(body, Event)
    return Report(
        event.tenant,
        event.event_id,
        event.event_type.strip().lower(),
        event.occurred_at or now,
        event.user,
        _tags(event.tags),
        event.units,
    )


def parse_hold(body: bytes | Raw, now: datetime) -> HoldRequest:
    hold = decode(body, HoldRequest)
    hold.provider, hold.model = hold.provider.strip().lower(), hold.model.strip()
    hold.service_tier = tiers.parse(hold.service_tier) if hold.service_tier else tiers.STANDARD
    return hold


def parse_release(body: bytes | Raw, now: datetime) -> Release:
    return decode(body, Release)


def check_age(occurred_at: datetime, now: datetime) -> datetime:
    """The moment in UTC, if it is within the window that ingest accepts."""
    if occurred_at is now:
        return now
    if not now - MAX_AGE <= occurred_at <= now + MAX_LEAD:
        raise Invalid(
            "occurred_at must be at most 400 days back and 5 minutes ahead", "occurred_at"
        )
    return occurred_at.astimezone(UTC)
