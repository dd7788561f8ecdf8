"""What needs a person, for the staff's first page. The most urgent kinds come first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import chain, islice

from sqlalchemy import func, select

from engine.audit import continuous
from engine.core import set_aside
from engine.core.database import Tx
from engine.core.models.deployment import Reconciliation, Schedule
from engine.core.models.guard import Refusal
from engine.core.models.payments import StripeRead, Topup
from engine.core.models.tenants import Tenant, Wallet
from engine.invoicing import invoices
from engine.metering import uncharged
from engine.money import Nanos
from engine.reporting import unsettled
from engine.tenants import alerts, tenants
from portal.notifications.models import Message

type Say = Callable[[Nanos], str]

RECENT = timedelta(days=7)


@dataclass(frozen=True, slots=True)
class Concern:
    """`endpoint` and `segments` name the page on which to follow it up."""

    kind: str
    tone: str
    text: str
    tenant: Tenant | None = None
    endpoint: str | None = None
    segments: dict[str, str] = field(default_factory=dict)


def concerns(tx: Tx, now: datetime, say: Say, offset: int, limit: int) -> list[Concern]:
    most = offset + limit
    found = chain(
        _books(tx, now, most),
        _jobs(tx, most),
        _invoices(tx, now, say, most),
        _unpriced(tx, now, most),
        _payments(tx, say, most),
        _loose_ends(tx, now, say),
    )
    return list(islice(found, offset, most))


def _day(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%d %b %Y}".lstrip("0")


def _tenant(tx: Tx, key: int) -> Tenant | None:
    return None if key == alerts.NO_TENANT else tenants.by_key(tx, key)


def _books(tx: Tx, now: datetime, most: int) -> Iterator[Concern]:
    page = "reports.reconciliation"
    latest = tx.scalar(select(Reconciliation).order_by(Reconciliation.ran_at.desc()).limit(1))
    if latest and (drifts := latest.report["drifts"]):
        places = "one place" if len(drifts) == 1 else f"{len(drifts):,} places"
        text = f"The reconciliation of {_day(latest.ran_at)} found drift in {places}."
        yield Concern("Drift", "bad", text, endpoint=page)
    for mark in continuous.faults(tx, most):
        text = f"The books are at fault: {mark.fault}."
        yield Concern("Fault in the books", "bad", text, _tenant(tx, mark.tenant_key), page)
    for alert in alerts.recent(tx, alerts.NO_TENANT, most, for_staff=True):
        if alert.kind == alerts.STRIPE_REFUSED and alert.raised_at > now - RECENT:
            text = f"{_day(alert.raised_at)}: {alert.message}"
            yield Concern(alerts.KINDS[alert.kind].subject, "bad", text)


def _jobs(tx: Tx, most: int) -> Iterator[Concern]:
    for job in tx.scalars(select(Schedule).order_by(Schedule.job)):
        if job.failing_since:
            text = f"“{job.job}” has been failing since {_day(job.failing_since)}: {job.problem}"
            yield Concern("Failed job", "bad", text)
    for item in set_aside.listed(tx, most):
        text = f"“{item.job}” could not handle {item.subject}, and will try again: {item.problem}"
        yield Concern("Failed job", "bad", text, _tenant(tx, item.tenant_key))
    stuck = StripeRead.next_attempt_at.is_not(None), StripeRead.problem.is_not(None)
    for read in tx.scalars(select(StripeRead).where(*stuck).limit(most)):
        text = f"Reading {read.subject} at Stripe failed, and will be tried again: {read.problem}"
        yield Concern("Payment not read", "bad", text)


def _invoices(tx: Tx, now: datetime, say: Say, most: int) -> Iterator[Concern]:
    for each in (*invoices.overdue(tx, now, most), *invoices.unsent(tx, now, most)):
        tenant, month = tenants.by_key(tx, each.invoice.tenant_key), f"{each.invoice.period:%B %Y}"
        page = "documents.invoice_detail", {"tenant": tenant.id, "invoice_id": each.invoice.id}
        if each.overdue and each.due_at:
            text = f"{say(each.owed)} for {month} was due on {_day(each.due_at)}."
            yield Concern("Overdue invoice", "bad", f"{text} New calls are refused.", tenant, *page)
        elif each.sent and each.sent.problem:
            text = f"The invoice for {month} is not sent: {each.sent.problem}"
            yield Concern("Invoice not sent", "warn", text, tenant, *page)
    postpaid = select(Tenant).join(Wallet, Wallet.tenant_key == Tenant.key).where(Wallet.postpaid)
    # In the order of the join, so that the search stops when it has enough.
    for tenant in tx.scalars(
        postpaid.where(Tenant.email.is_(None)).order_by(Tenant.key).limit(most)
    ):
        text = "It is postpaid and has no email address for invoices."
        yield Concern("No email", "warn", text, tenant, "staff.tenant", {"tenant": tenant.id})


def _unpriced(tx: Tx, now: datetime, most: int) -> Iterator[Concern]:
    last = func.max(Refusal.refused_at)
    refused = (
        select(Refusal.code, Refusal.detail, func.count(), last)
        .where(Refusal.code.in_(("unknown_model", "unknown_meter")))
        .where(Refusal.refused_at > now - RECENT)
        .group_by(Refusal.code, Refusal.detail)
    )
    for code, detail, count, at in tx.execute(refused.order_by(last.desc()).limit(most)):
        when = f"A request was refused on {_day(at)}"
        if count > 1:
            when = f"{count:,} requests were refused, the last on {_day(at)}"
        # What follows the semicolon is advice for the app's developer.
        text = f"{when}, with “{detail.partition('; ')[0]}”."
        yield Concern(code.replace("_", " ").capitalize(), "warn", text, endpoint="admin.prices")
    if names := [each.name for each in uncharged.recent(tx, now) if each.last_seen > now - RECENT]:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        text = f"Turns counted {names[0]}{more}, which could not be priced."
        yield Concern("Not charged", "warn", text, endpoint="admin.prices")


def _payments(tx: Tx, say: Say, most: int) -> Iterator[Concern]:
    mismatched = select(Topup).where(Topup.status == "mismatch").order_by(Topup.created_at.desc())
    for topup in tx.scalars(mismatched.limit(most)):
        tenant = tenants.by_key(tx, topup.tenant_key)
        text = f"A payment does not match its top-up of {say(topup.amount)}, so it is not credited."
        page = "topups.detail", {"tenant": tenant.id, "topup_id": topup.id}
        yield Concern("Payment to review", "warn", text, tenant, *page)


def _loose_ends(tx: Tx, now: datetime, say: Say) -> Iterator[Concern]:
    lost = select(func.count()).where(Message.status == "failed", Message.created_at > now - RECENT)
    if count := tx.scalar(lost):
        text = f"{count:,} of the last week's emails and webhooks could not be delivered."
        yield Concern("Failed delivery", "warn", text, endpoint="admin.webhooks")
    count, amount = unsettled.unreported_total(tx, now)
    if count:
        holds = "A hold" if count == 1 else f"{count:,} holds"
        text = f"{holds} for up to {say(amount)} expired with no report."
        yield Concern("Unreported hold", "plain", text, endpoint="staff.unreported_holds")
