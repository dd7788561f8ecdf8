"""The demo's sample data. Its money arrives through Stripe, like anyone's.

`demo_clock` dates it over three months. Every step is idempotent, so an interrupted start just resumes.
"""

import json
import os
import random
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any

import httpx2

from engine import upkeep
from engine.admin import pins
from engine.admin.owner import as_owner
from engine.core.models.guard import Budget
from engine.core.models.payments import Topup
from engine.core.models.tenants import Tenant
from engine.core.periods import DAY, day_of, month_of, next_month, previous_month, start_of, utcnow
from engine.invoicing import closing, invoices
from engine.invoicing import collection as invoicing
from engine.metering import budgets
from engine.money import UNIT
from engine.outcomes import Refused
from engine.payments import plans, purchases, settlement
from engine.pricing import changes, rate_cards
from engine.stripe_api import customers
from engine.tenants import tenants, wallets
from portal.accounts import keys, users
from portal.local import demo_clock
from portal.local.cluster import Cluster
from portal.runtime import Runtime

_DAYS = 92
# id, name, time zone, postpaid, turns a day, and top-ups by how many days ago they were
_TENANTS: list[tuple[str, str, str, bool, int, dict[int, int]]] = [
    (
        "acme",
        "Acme Support",
        "America/New_York",
        False,
        110,
        {_DAYS: 100, 55: 100, 31: 100, 9: 100},
    ),
    ("lumen", "Lumen Tutors", "Asia/Tokyo", False, 14, {_DAYS: 25, 26: 10}),
    ("northwind", "Northwind Legal", "Europe/Paris", True, 30, {}),
]
_REFUNDED_TOP_UP = 2
_LOGINS = [
    ("owner@example.com", "owner", ("acme", "northwind")),
    ("viewer@example.com", "viewer", ("acme",)),
    ("support@example.com", "support", ()),
    ("operator@example.com", "operator", ()),
]
# provider, model, how often, typical input and output tokens
_MODELS = [
    ("openai", "gpt-5-mini", 34, 5000, 900),
    ("anthropic", "claude-sonnet-4-6", 26, 9000, 1100),
    ("openai", "gpt-5", 10, 7000, 2000),
    ("openai", "gpt-5-2025-08-07", 6, 7000, 2000),
    ("google", "gemini-2.5-flash", 18, 14000, 1200),
    ("anthropic", "claude-opus-4-8", 3, 12000, 1800),
    ("openai", "text-embedding-3-small", 3, 3000, 0),
]
_TAGS = ("chat", "search", "summary", "triage")


def prepare(runtime: Runtime) -> str:
    """Fill the sandbox if that has not been done, and say how to use it."""
    url, home = runtime.settings.listen_url, runtime.settings.home
    saved = home / "demo.json"
    if not saved.exists():
        password = secrets.token_hex(6)
        saved.write_text(json.dumps({"password": password, "key": _fill(runtime, password)}))
    access = json.loads(saved.read_text())
    turn = {
        "tenant": "acme",
        "event_id": f"first-turn-{secrets.token_hex(3)}",
        "provider": "openai",
        "model": "gpt-4o",
        "usage": {"prompt_tokens": 1200, "completion_tokens": 300},
    }
    logins = "\n".join(f"  {role:9} {email:21} {access['password']}" for email, role, _ in _LOGINS)
    return f"""
turnledger is at {url}  (a sandbox: no real money moves)

Sign in with an email and password:
{logins}

API key: {access["key"]}

Debit a turn. Send it twice: the second is a duplicate.
  curl {url}/v1/turns -H 'Authorization: Bearer {access["key"]}' -H 'Content-Type: application/json' -d '{json.dumps(turn)}'

For other commands on this data, set TURNLEDGER_HOME={home}
Press Ctrl+C to stop."""  # noqa: E501


def _fill(runtime: Runtime, password: str) -> str:
    password_hash, now = users.hash_password(password), utcnow()
    made, owner_url = {}, Cluster(runtime.settings.home).url("owner")
    with as_owner(owner_url) as tx:
        terms = pins.present(tx, "enterprise")
        terms.markup = Decimal("1.10")
        pins.pin(tx, terms)
    with demo_clock.running(owner_url) as set_clock:
        for name, title, zone, postpaid, per_day, topups in _TENANTS:
            # The worker would close an old postpaid tenant's months before they had their usage.
            set_clock(now if postpaid else now - (_DAYS + 1) * DAY)
            with runtime.portal.transaction(staff=True) as tx:
                made[name], _ = tenants.create(
                    tx,
                    name,
                    title,
                    postpaid=postpaid,
                    timezone=zone,
                    email=f"billing@{name}.example",
                )
                if postpaid:
                    changes.add_meter(tx, "page_scanned", "0.012")
                    rate_cards.choose(tx, wallets.lock(tx, made[name].key), "enterprise")
            history = list(_history(made[name], per_day, postpaid, now))
            _live_through(runtime, made[name], history, topups, set_clock, now)
    # The correction is a program of its own, and can load while the rest is done.
    with ThreadPoolExecutor(1) as beside:
        correcting = beside.submit(_correct, runtime, made["acme"], now)
        _invoice(runtime, made["northwind"], now)
        _subscribe(runtime, made["acme"])
        correcting.result()

    with runtime.portal.transaction(staff=True) as tx:
        for email, role, memberships in _LOGINS:
            user = users.find(tx, email) or users.create(tx, email, password_hash)
            users.set_password(tx, user, password_hash)
            for name in memberships or [""]:
                users.grant(tx, user, role, made[name].key if name else None)
        for period, end_user, cap in [("day", "*", 5), ("month", "", 150)]:
            budgets.put(tx, Budget(made["acme"].key, "owner", period, end_user, cap * UNIT))
        secret = keys.create(tx, "Demo", ["ingest", "manage"], None)

    hold = {"provider": "anthropic", "model": "claude-opus-4-8", "max_input_tokens": 20_000}
    for tenant, event_id, ttl, output in [
        ("acme", "chat-in-flight", 86_400, 4000),
        ("acme", "chat-never-reported", 1, 4000),
        ("lumen", "too-large-a-job", 900, 9_000_000),
    ]:
        runtime.billing.hold(
            hold
            | {
                "tenant": tenant,
                "event_id": event_id,
                "ttl_seconds": ttl,
                "max_output_tokens": output,
            }
        )
    unpriced = {"tenant": "lumen", "event_id": "trial-run-1", "provider": "openai"}
    runtime.billing.debit([unpriced | {"model": "tutor-v2", "tokens": {"input": 900}}])
    upkeep.catch_up(runtime.payments_billing)
    return secret


def _live_through(
    runtime: Runtime,
    tenant: Tenant,
    history: list[dict[str, Any]],
    topups: dict[int, int],
    set_clock: Callable[[datetime], None],
    now: datetime,
) -> None:
    """Each top-up on the morning of its day, and then the usage until the next."""
    today = day_of(now, tenant.zone)
    ages = list(topups) or [_DAYS]
    mornings = [start_of(today - age * DAY, tenant.zone) + timedelta(hours=5.7) for age in ages]
    for number, (since, until) in enumerate(pairwise([*mornings, now + DAY])):
        set_clock(since)
        if topups:
            paid = _top_up(runtime, tenant, number, topups[ages[number]])
            if number == _REFUNDED_TOP_UP and not paid.refunded:
                set_clock(since + timedelta(minutes=12))
                amount = 20 * UNIT // runtime.deployment.currency.minor
                refund = {"payment_intent": paid.payment_intent, "amount": amount}
                runtime.stripe_account.api.refunds.create(refund)
                settlement.settle(runtime.stripe_account, paid.id)
        outcomes = runtime.billing.debit(t for t in history if since <= t["occurred_at"] < until)
        if refused := next((o for o in outcomes if isinstance(o, Refused)), None):
            raise RuntimeError(f"sample usage was refused: {refused.detail}")


def _top_up(runtime: Runtime, tenant: Tenant, number: int, amount: int) -> Topup:
    code = "TRIAL5" if number == 0 else None
    topup, _ = purchases.start(
        runtime.stripe_account,
        tenant,
        purchases.Purchase(amount * UNIT, promotion_code=code, idempotency_key=f"demo-{number}"),
        lambda topup_id: f"{runtime.settings.listen_url}/checkout/{topup_id}/return",
    )
    card = {"card_number": "4242424242424242"}
    paid = httpx2.post(topup.checkout_url or "", data=card, timeout=30, trust_env=False)
    if paid.is_error:
        paid.raise_for_status()
    return settlement.settle(runtime.stripe_account, topup.id) or topup


def _subscribe(runtime: Runtime, tenant: Tenant) -> None:
    """A plan that costs 40 a month, and credits 50."""
    account = runtime.stripe_account
    theirs = {"customer": customers.ensure(account, tenant)}
    if not account.api.subscriptions.list(theirs).data:
        price = account.api.prices.create(
            {
                "currency": account.currency.code.lower(),
                "unit_amount": 40 * UNIT // account.currency.minor,
                "recurring": {"interval": "month"},
                "product_data": {"name": "Team"},
                "nickname": "Team",
                "metadata": {plans.CREDIT_TAG: "50"},
            }
        )
        account.api.subscriptions.create(theirs | {"items": [{"price": price.id}]})
    plans.credit(account, account.api.subscriptions.list(theirs).data[0].latest_invoice)


def _correct(runtime: Runtime, tenant: Tenant, now: datetime) -> None:
    """By the command, since a serving process has no code that gives credit."""
    day = str(previous_month(month_of(day_of(now, tenant.zone))) + 16 * DAY)
    # The demo must never reach the deployment that the visitor's own settings name.
    ours = {name for name in os.environ if name.startswith("TURNLEDGER_")}
    others = {n: v for n, v in os.environ.items() if n not in ours - {"TURNLEDGER_POSTGRES_BIN"}}
    subprocess.run(
        [
            *(sys.executable, "-P", "-c", "from portal.cli import main; main()"),
            *("correct", "--apply", "--name", f"doubled-{day}"),
            *("--reason", "A release counted each token twice."),
            *("--tenant", tenant.id, "--from", day, "--to", day, "--reduce", "50"),
        ],
        env=others | {"TURNLEDGER_HOME": str(runtime.settings.home)},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def _history(
    tenant: Tenant, per_day: int, metered: bool, now: datetime
) -> Iterator[dict[str, Any]]:
    """Growing use, in working hours, with quieter weekends."""
    today = day_of(now, tenant.zone)
    for age in range(_DAYS, -1, -1):
        day = today - age * DAY
        chance = random.Random(f"{tenant.id} {day}")
        busy = (
            (1.25 - 0.6 * age / _DAYS)
            * (0.4 if day.weekday() >= 5 else 1)
            * chance.uniform(0.8, 1.2)
        )
        hours = sorted(chance.triangular(6, 23, 13) for _ in range(round(per_day * busy)))
        for number, hour in enumerate(hours):
            at = start_of(day, tenant.zone) + timedelta(hours=hour)
            common = {
                "tenant": tenant.id,
                "event_id": f"conv-{day:%m%d}{number // 3:02x}:{number % 3 + 1}",
                "occurred_at": at,
                "user": f"user-{1001 + int(chance.expovariate(0.25))}",
                "tags": [chance.choice(_TAGS)],
            }
            if at > now:
                break
            if metered and chance.random() < 0.4:
                yield common | {"event_type": "page_scanned", "units": chance.randint(2, 90)}
            else:
                yield common | _turn(chance)


def _turn(chance: random.Random) -> dict[str, Any]:
    provider, model, _, *typical = chance.choices(_MODELS, [m[2] for m in _MODELS])[0]
    prompt, output = (int(size * chance.lognormvariate(0, 0.6)) for size in typical)
    cached = int(prompt * chance.choice((0, 0, 0.6, 0.85))) if output else 0
    turn: dict[str, Any] = {"provider": provider, "model": model}
    if chance.random() < 0.015:
        return turn | {"prompt_bytes": prompt * 4, "completion_bytes": output}
    return turn | {"tokens": {"input": prompt - cached, "cache_read": cached, "output": output}}


def _invoice(runtime: Runtime, tenant: Tenant, now: datetime) -> None:
    """Three closed months, with a straggler that misses its own invoice."""
    last = previous_month(month_of(day_of(now, tenant.zone)))
    second = previous_month(last)

    def close(month: date) -> None:
        ended = start_of(next_month(month), tenant.zone)
        closing.close(runtime.payments, tenant, month, min(ended + timedelta(hours=1.1), now))

    close(previous_month(second))
    close(second)
    straggler = {"tenant": tenant.id, "event_id": "archive-scan-0427", "event_type": "page_scanned"}
    occurred_at = start_of(second + 26 * DAY, tenant.zone) + timedelta(hours=17)
    runtime.billing.debit(
        [straggler | {"units": 340, "occurred_at": occurred_at, "user": "user-1002"}]
    )
    close(last)
    invoicing.send_due(runtime.stripe_account)
    with runtime.payments.transaction(read_only=True) as tx:
        closed = invoices.standings(tx, tenant.key, now)
    for each in closed:
        if each.invoice.period < last and each.sent and each.payable:
            runtime.stripe_account.api.invoices.pay(each.sent.stripe_id)
