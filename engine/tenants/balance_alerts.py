"""Telling a prepaid tenant that its wallet is low, or empty. The worker does it, never the debit."""

from collections.abc import Collection, Iterator

from sqlalchemy import BigInteger, case, exists, func, select

from engine.core.database import Tx
from engine.core.models.books import Entry
from engine.core.models.guard import UnpaidTurn
from engine.core.models.payments import Purpose, Topup
from engine.core.models.prices import RateCard
from engine.core.models.tenants import Tenant, Wallet
from engine.core.queries import among
from engine.money import Currency, format_amount
from engine.tenants import alerts
from engine.tenants.alerts import Raised

# Naming `topup_id` lets these use the small index of payment entries.
_CREDITS = (
    (Entry.tenant_key == Wallet.tenant_key) & Entry.topup_id.is_not(None) & (Entry.amount > 0)
)


def watch(tx: Tx, currency: Currency, tenant_keys: Collection[int]) -> None:
    """Low is, by default, a tenth of the last top-up. Empty is too little for any turn at all,
    or for one that is already owed. Each crosses again only after a credit has lifted it."""
    alerts.announce_all(tx, _crossings(tx, currency, tenant_keys))


def _crossings(tx: Tx, currency: Currency, tenant_keys: Collection[int]) -> Iterator[Raised]:
    latest = RateCard.id.in_(select(func.max(RateCard.id)).group_by(RateCard.name))
    minimums = dict(tx.execute(select(RateCard.name, RateCard.minimum).where(latest)).all())
    minimum = case(minimums, value=Wallet.rate_card, else_=1)
    # A correction of a few cents says nothing of how much the customer runs on.
    corrects = exists().where(
        Topup.tenant_key == Entry.tenant_key,
        Topup.id == Entry.topup_id,
        Topup.purpose == Purpose.CORRECTION,
    )
    bought = select(Entry.amount).where(_CREDITS, Entry.kind == "topup", ~corrects)
    last_topup = bought.order_by(Entry.id.desc())
    a_tenth = last_topup.limit(1).correlate(Wallet).scalar_subquery() // 10
    threshold = func.coalesce(Tenant.low_balance, a_tenth, 0, type_=BigInteger)
    owing = exists().where(
        UnpaidTurn.tenant_key == Wallet.tenant_key, UnpaidTurn.charge > Wallet.balance
    )
    last_credit = select(func.max(Entry.id)).where(_CREDITS).correlate(Wallet, Tenant)
    found = tx.execute(
        select(
            Wallet.tenant_key,
            Wallet.balance,
            threshold,
            owing,
            Wallet.balance < minimum,
            last_credit.scalar_subquery(),
            last_credit.where(Entry.balance_after >= threshold).scalar_subquery(),
        )
        .join(Tenant, Tenant.key == Wallet.tenant_key)
        .where(among(Wallet.tenant_key, tenant_keys), ~Wallet.postpaid, Wallet.last_seq > 0)
        .where((Wallet.balance < func.greatest(threshold, minimum)) | owing)
    )
    for key, balance, low, owes, spent, credit, credit_above_low in found.all():
        data: dict[str, object] = {"balance": format_amount(balance)}
        if owes or spent:
            purpose = "a turn that is still unpaid" if owes else "any new work"
            message = f"The wallet holds {currency.say(balance)}, too little for {purpose}."
            yield Raised(key, alerts.EMPTY, str(credit), f"{message} Top up to carry on.", data)
        if credit_above_low is not None and balance < low:
            message = f"The balance is {currency.say(balance)}, below {currency.say(low)}."
            data = data | {"threshold": format_amount(low)}
            yield Raised(key, alerts.LOW_BALANCE, str(credit_above_low), message, data)
