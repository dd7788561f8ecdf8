"""Moving tenants in, and correcting charges. Only the command line calls these: they need the
schema owner's URL and a Stripe key that can write coupons, and the service holds neither."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from sqlalchemy import select

from engine.core.database import Database
from engine.core.models.tenants import Tenant, Wallet
from engine.core.periods import utcnow
from engine.errors import Conflict, Problem
from engine.owner_credit import corrections, covered_topups, moving_in
from engine.owner_credit.corrections import Order, Share
from engine.pricing import rate_cards
from engine.pricing.book import Edition
from engine.stripe_api import customers
from engine.stripe_api.account import StripeAccount
from engine.tenants import tenants
from portal.actions import tenants as tenant_actions
from portal.actions.actor import Actor
from portal.importer.tenant_file import Arrival

log = logging.getLogger(__name__)


class _RolledBack(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Done[T, R]:
    subject: T
    result: R | None = None
    fault: str | None = None


def _each[T, R](subjects: Sequence[T], work: Callable[[T], R]) -> Iterator[Done[T, R]]:
    """In order, a few at once. One that fails stops no other."""

    def attempt(subject: T) -> Done[T, R]:
        try:
            return Done(subject, work(subject))
        except Problem as problem:
            return Done(subject, fault=str(problem))
        except Exception as error:
            log.exception("an unforeseen error")
            return Done(subject, fault=str(error).partition("\n")[0])

    with ThreadPool(covered_topups.AT_ONCE) as pool:
        yield from pool.imap(attempt, subjects)


@dataclass(frozen=True, slots=True)
class Owner:
    """`database` connects as the schema owner, and `account` has the key that writes coupons."""

    actor: Actor
    database: Database
    account: StripeAccount

    def correct(
        self, order: Order, tenant_id: str | None, progress: Callable[[int], object], *, apply: bool
    ) -> Iterator[Done[Tenant, list[Share]]]:
        now = utcnow()
        with self.database.transaction(read_only=True) as tx:
            corrections.check(tx, order)
            book = Edition(tx, 0)
            everyone = select(Tenant).order_by(Tenant.id)
            chosen = [tenants.get(tx, tenant_id)] if tenant_id else tx.scalars(everyone).all()

        def correct_one(tenant: Tenant) -> list[Share]:
            with self.database.transaction(read_only=not apply) as tx:
                shares = corrections.work_out(tx, book, tenant, order, now, progress, apply=apply)
                for share in shares:
                    if apply and not share.recorded_before:
                        amount = book.currency.say(share.amount)
                        detail = f"{order.name}: {amount} for {share.count:,} rows ({order.terms})"
                        self.actor.record(tx, "charges corrected", tenant, detail)
            for share in shares if apply else ():
                corrections.pay(self.account, tenant, order, share)
            return shares

        return _each(chosen, correct_one)

    def check_arrivals(self, arrivals: Sequence[Arrival]) -> Iterator[Done[Arrival, bool]]:
        """Changes nothing. Each result says whether the tenant is fully moved in already."""
        first_line: dict[str, int] = {}
        for arrival in reversed(arrivals):
            first_line[f"id {arrival.id}"] = arrival.line
            first_line[f"stripe_customer {arrival.stripe_customer}"] = arrival.line

        def check(arrival: Arrival) -> bool:
            for name, value in [("id", arrival.id), ("stripe_customer", arrival.stripe_customer)]:
                if value and (line := first_line[f"{name} {value}"]) != arrival.line:
                    raise Conflict(f"{name} {value} is also on line {line}")
            return self._check_arrival(arrival)

        return _each(arrivals, check)

    def _check_arrival(self, arrival: Arrival) -> bool:
        currency = self.account.currency
        moving_in.check_balance(currency, arrival.balance, postpaid=arrival.postpaid)
        # Creating it and rolling back applies the very rules that the real thing will.
        with suppress(_RolledBack), self.actor.within(None) as tx:
            made, new = tenants.create(
                tx,
                arrival.id,
                arrival.name,
                postpaid=arrival.postpaid,
                timezone=arrival.timezone,
                email=arrival.email,
            )
            tenant = None if new else made
            card = arrival.rate_card and rate_cards.check_pinned(tx, arrival.rate_card)
            if tenant and card and card != tx.get_one(Wallet, tenant.key).rate_card:
                raise Conflict(f"tenant {arrival.id} exists with another rate_card")
            topup = tenant and moving_in.earlier_opening(tx, currency, tenant, arrival.balance)
            customer = tenant and customers.id_of(tx, tenant.key)
            raise _RolledBack
        if wanted := arrival.stripe_customer:
            if customer not in (None, wanted):
                raise Conflict(f"tenant {arrival.id} exists with another stripe_customer")
            customers.check_adoptable(self.account, wanted, tenant.key if tenant else None)
        opened = not arrival.balance or bool(topup and topup.status == "paid")
        return tenant is not None and opened and wanted in (None, customer)

    def move_in(self, arrivals: Sequence[Arrival]) -> Iterator[Done[Arrival, None]]:
        return _each(arrivals, self._move_in)

    def _move_in(self, arrival: Arrival) -> None:
        actor, currency = self.actor, self.account.currency
        tenant, _ = tenant_actions.create(
            actor,
            arrival.id,
            arrival.name,
            postpaid=arrival.postpaid,
            timezone=arrival.timezone,
            email=arrival.email,
            rate_card=arrival.rate_card,
        )
        # The balance includes whatever a plan has credited so far, so only later invoices count.
        customer = arrival.stripe_customer
        if customer and customers.adopt(self.account, tenant.key, customer, utcnow()):
            with actor.within(tenant) as tx:
                actor.record(tx, "Stripe customer set", tenant, f"From none to {customer}")
        if arrival.balance:
            with self.database.transaction() as tx:
                topup, new = moving_in.opening(tx, currency, tenant, arrival.balance)
                if new:
                    actor.record(tx, "balance opened", tenant, currency.say(arrival.balance))
            covered_topups.credit(self.account, tenant, topup.id)
