"""Random sequences of everything, checked step by step against an independent model."""

import math
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from engine.billing import Billing
from engine.core.database import Database
from engine.errors import Conflict
from engine.invoicing import closing
from engine.outcomes import Billed, Duplicate, Held, Refused, Taken
from engine.owner_credit.corrections import Order
from engine.payments import plans, settlement
from engine.pricing import rate_cards
from engine.reporting.filters import Filter
from engine.reporting.summary import totals as usage_totals
from engine.tenants import tenants, wallets
from portal.actions.actor import Actor
from portal.actions.owner_credit import Owner
from portal.importer.tenant_file import Arrival
from tests.harness import event, hold, turn, unique
from tests.payments.helpers import subscribe

CENT, MINIMUM, MARKUP = 10**7, 10**6, Fraction(5, 4)


@dataclass
class Model:
    """The rules of the design, for one tenant, with no database."""

    postpaid: bool
    balance: int = 0
    holds: dict = field(default_factory=dict)  # id: (amount, input bound, expiry)
    unpaid: dict = field(default_factory=dict)  # id: (work, charge, month), oldest first
    billed: dict = field(default_factory=dict)  # id: (work, charge)
    uninvoiced: list = field(default_factory=list)  # (month, charge)
    closed: tuple = (0, 0)
    carry: int = 0
    markup: Fraction = MARKUP
    accrued: set = field(default_factory=set)  # the ids that were billed while postpaid
    corrected: set = field(default_factory=set)
    given_back: int = 0  # of postpaid rows, and not on an invoice yet

    def held(self, now, but=None):
        return sum(
            amount for name, (amount, _, end) in self.holds.items() if end > now and name != but
        )

    def report(self, name, work, month, now):
        kind, count = work
        if name in self.billed:
            first, charge = self.billed[name]
            same = first == work or (
                "page" not in (kind, first[0]) and "estimate" in (kind, first[0])
            )
            return "duplicate" if same else "conflict", charge
        if name in self.unpaid:
            work, charge, month = self.unpaid[name]
        elif kind == "estimate":
            cap, bound, _ = self.holds.get(name, (MINIMUM, 0, None))
            charge = min(max(math.ceil(bound * 1000 * self.markup), MINIMUM), cap)
        else:
            charge = count * CENT if kind == "page" else math.ceil(count * 1000 * self.markup)
        if not self.postpaid and charge > self.balance - self.held(now, but=name):
            if self.holds.pop(name, None):
                self.unpaid[name] = work, charge, month
            return "unpaid" if name in self.unpaid else "refused", charge
        self.holds.pop(name, None)
        self.unpaid.pop(name, None)
        self.billed[name] = work, charge
        if self.postpaid:
            self.uninvoiced.append((month, charge))
            self.accrued.add(name)
        else:
            self.balance -= charge
        return "billed", charge

    def hold(self, name, bound, ttl, now):
        amount = max(math.ceil(bound * 1000 * self.markup), MINIMUM)
        if name in self.billed:
            return "billed"
        if name in self.holds and self.holds[name][2] > now:
            return "held"
        if self.unpaid:
            return "unpaid_turns"
        if not self.postpaid and amount > self.balance - self.held(now):
            return "insufficient_balance"
        self.holds[name] = amount, bound, now + timedelta(seconds=ttl)
        return amount

    def move(self, amount, now):
        self.balance += amount
        for name, (work, charge, month) in list(self.unpaid.items()):
            if charge > self.balance - self.held(now):
                break
            self.report(name, work, month, now)

    def correct(self, name, now):
        """Give back half of a row's charge, once."""
        if name in self.billed and name not in self.corrected:
            self.corrected.add(name)
            half = math.ceil(Fraction(self.billed[name][1], 2))
            if name in self.accrued:
                self.given_back += half
            else:
                self.move(math.ceil(Fraction(half, CENT)) * CENT, now)

    def close(self, month):
        """An invoice for each open month with usage. Stragglers go on the first, or on their own.
        The tenants did not exist in these months, so none is empty."""
        if month <= self.closed:
            return []
        ended = {when for when, _ in self.uninvoiced if when <= month}
        months = sorted(when for when in ended if when > self.closed)
        return [
            self.issue(each) for each in months or ([month] if ended or self.given_back else [])
        ]

    def issue(self, month):
        total = sum(charge for when, charge in self.uninvoiced if when <= month)
        total, self.given_back = total - self.given_back, 0
        self.uninvoiced = [each for each in self.uninvoiced if each[0] > month]
        due = (total + self.carry) // CENT * CENT
        due = due if due >= 50 * CENT else 0
        self.closed, self.carry = month, total + self.carry - due
        return total, due


def summary(outcome):
    match outcome:
        case Billed(receipt):
            return "billed", receipt.charge
        case Duplicate(receipt, differs_in):
            return "conflict" if differs_in else "duplicate", receipt.charge
        case Refused(code="insufficient_balance"):
            return "unpaid" if outcome.unpaid else "refused", outcome.required


_names = st.integers(0, 11).map(str)
_work = st.one_of(
    st.tuples(st.just("tokens"), st.sampled_from([1, 333, 90_001, 400_000, 1_100_000])),
    st.tuples(st.just("page"), st.sampled_from([1, 45])),
    st.just(("estimate", 0)),
)
_which = st.integers(0, 1)


def test_the_engine_follows_the_model(new_site):
    site, seen = new_site(markup="1.25"), set()
    assert site.cli("pin", "--rate-card", "dear", "--markup", "2").returncode == 0
    account, database = site.stripe_account, Database(site.owner_url)
    owner = Owner(Actor(site.runtime, "test"), database, account)

    class Books(RuleBasedStateMachine):
        @initialize(postpaid=st.booleans())
        def start(self, postpaid):
            self.now, self.payments = datetime(2026, 3, 15, tzinfo=UTC), []
            self.billing = Billing(site.runtime.ingest, lambda: self.now)
            site.runtime.payments_billing.clock = lambda: self.now
            self.tenants = [site.tenant(), site.tenant(postpaid=postpaid)]
            first, self.tried = self.tenants[0], False
            arrival = Arrival(1, first.id, first.name, None, "UTC", False, None, None, 100 * CENT)
            assert [done.fault for done in owner.move_in([arrival])] == [None]
            self.models = [Model(False, 100 * CENT), Model(postpaid)]

        @rule(
            batch=st.lists(
                st.tuples(_which, _names, _work, st.sampled_from([0, 0, 40, 100])),
                min_size=1,
                max_size=6,
            )
        )
        def report(self, batch):
            sent, expected = [], []
            for which, name, (kind, count), days_late in batch:
                tenant, at = self.tenants[which], self.now - timedelta(days=days_late)
                item = (
                    event(tenant, count, name)
                    if kind == "page"
                    else turn(tenant, event_id=name, tokens={"input": count})
                )
                sent.append(item | {"occurred_at": at})
                expected.append(
                    self.models[which].report(name, (kind, count), (at.year, at.month), self.now)
                )
            assert [summary(outcome) for outcome in self.billing.debit(sent)] == expected
            seen.update(word for word, _ in expected)

        @rule(
            which=_which,
            names=st.lists(_names, min_size=1, max_size=5),
            bound=st.sampled_from([0, 20_000, 300_000]),
            ttl=st.sampled_from([60, 86_400]),
        )
        def hold(self, which, names, bound, ttl):
            for name in names:
                outcome = self.billing.hold(
                    hold(
                        self.tenants[which], event_id=name, max_input_tokens=bound, ttl_seconds=ttl
                    )
                )
                got = (
                    outcome.amount
                    if isinstance(outcome, Held)
                    else outcome.state
                    if isinstance(outcome, Taken)
                    else outcome.code
                )
                assert got == self.models[which].hold(name, bound, ttl, self.now)

        @rule(name=_names)
        def overrun(self, name):
            self.hold(0, [name], 0, 60)
            self.report([(0, name, ("tokens", 900_000), 0)])

        @rule(which=_which, name=_names)
        def release(self, which, name):
            outcome = self.billing.release({"tenant": self.tenants[which].id, "event_id": name})
            assert outcome.found == (self.models[which].holds.pop(name, None) is not None)

        @rule(seconds=st.sampled_from([59, 60, 20 * 86_400]))
        def wait(self, seconds):
            self.now += timedelta(seconds=seconds)

        @rule(which=_which, cents=st.sampled_from([50, 130]))
        def top_up(self, which, cents):
            model = self.models[which]
            if model.postpaid and model.balance >= 0:
                with pytest.raises(Conflict, match="invoiced monthly"):
                    site.start_topup(self.tenants[which], "1")
                return
            self.payments.append(
                [which, site.top_up(self.tenants[which], f"{cents / 100:.2f}"), cents]
            )
            self.models[which].move(cents * CENT, self.now)

        @precondition(lambda self: self.payments and self.payments[-1][2])
        @rule(cents=st.sampled_from([20, 130]))
        def refund(self, cents):
            which, topup, left = self.payments[-1]
            self.payments[-1][2] -= (cents := min(cents, left))
            site.stripe_account.api.refunds.create(
                {"payment_intent": topup.payment_intent, "amount": cents}
            )
            settlement.settle(site.stripe_account, topup.id)
            self.models[which].move(-cents * CENT, self.now)
            seen.add("refund")

        @rule(days_back=st.sampled_from([31, 62]), last_minute=st.lists(_names, max_size=2))
        def close(self, days_back, last_minute):
            self.report([(1, name, ("page", 60), days_back) for name in last_minute])
            month = (self.now - timedelta(days=days_back)).date().replace(day=1)
            issued = closing.close(site.runtime.payments, self.tenants[1], month, self.now)
            expected = self.models[1].close((month.year, month.month))
            assert [(invoice.total, invoice.amount_due) for invoice in issued] == expected
            seen.update(["invoice"] if issued else [])

        @rule(which=_which, dear=st.booleans())
        def choose_card(self, which, dear):
            with site.staff() as tx:
                wallet = wallets.lock(tx, self.tenants[which].key)
                rate_cards.choose(tx, wallet, "dear" if dear else "default")
            self.models[which].markup = 2 if dear else MARKUP

        @precondition(lambda self: not self.tried)
        @rule()
        def trial(self):
            self.tried = True
            site.start_topup(self.tenants[0], "0.50", by_invoice=True, promotion_code="TRIAL5")
            self.models[0].move(50 * CENT, self.now)

        @precondition(lambda self: self.models[1].balance <= 0)
        @rule()
        def pay_for_a_plan(self):
            plan = subscribe(site, site.customer(self.tenants[1]), 100, "0.305", quantity=2)
            for _ in range(2):
                plans.credit(account, plan.latest_invoice)
            self.models[1].move(61 * CENT, self.now)

        @rule(which=_which, name=_names)
        def correct(self, which, name):
            days = date(2025, 1, 1), date(2099, 1, 1)
            order = Order(unique("half"), "Why", *days, Decimal(50), event_ids=(name,))
            [done] = owner.correct(order, self.tenants[which].id, int, apply=True)
            self.models[which].correct(name, self.now)
            assert done.fault is None
            seen.update("adjusted" if each.postpaid else "given back" for each in done.result)

        @rule()
        def switch_billing(self):
            model = self.models[1]
            try:
                with site.staff() as tx:
                    tenants.set_postpaid(tx, self.tenants[1], not model.postpaid)
            except Conflict:
                assert model.balance < 0 or model.unpaid
            else:
                assert model.balance >= 0
                assert not model.unpaid
                model.postpaid = not model.postpaid

        @rule()
        def roll_up(self):
            site.roll_up()

        @invariant()
        def wallets_agree(self):
            with site.staff() as tx:
                for tenant, model in zip(self.tenants, self.models, strict=True):
                    wallet, totals = (
                        wallets.standing(tx, tenant.key, self.now),
                        usage_totals(tx, tenant, Filter()),
                    )
                    assert (wallet.balance, wallet.held) == (model.balance, model.held(self.now))
                    assert wallet.unpaid == sum(charge for _, charge, _ in model.unpaid.values())
                    owed = sum(charge for _, charge in model.uninvoiced)
                    assert wallet.unbilled == owed - model.given_back
                    assert (totals.count, totals.charge) == (
                        len(model.billed),
                        sum(c for _, c in model.billed.values()),
                    )

    run_state_machine_as_test(Books, settings=settings(max_examples=40, stateful_step_count=40))

    database.close()
    outcomes = {"billed", "duplicate", "conflict", "refused", "unpaid", "refund", "invoice"}
    assert seen == outcomes | {"adjusted", "given back"}
    assert len(site.sql("SELECT DISTINCT purpose FROM topups WHERE status = 'paid'")) == 4
    assert site.faults() == []
