"""Filters, exports, statements and reports: the same rows always have the same total."""

import hashlib
import io
import re
import struct
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from html import unescape
from itertools import count
from unittest.mock import Mock

import pytest
from pypdf import PdfReader

from engine.core import pacing
from engine.core.periods import DAY, day_of, month_of, previous_month, start_of, utcnow
from engine.pricing.book import Edition
from engine.reporting import digest, export, ledger, model_names
from engine.reporting.filters import Filter
from tests.harness import Site, event, turn, usd
from tests.pages import amounts_on, rows_of, total_on

HOSTILE = [
    '=HYPERLINK("http://x","y")',
    "+1",
    "-2",
    "@SUM(A1)",
    " =1+1",
    'say "hi", ok',
    "<script>alert(1)</script>",
    "naïve 😀",
]


@pytest.fixture(scope="module")
def books(postgres, tmp_path_factory):
    """One tenant with varied usage, of which only part is rolled up."""
    site = Site(postgres, tmp_path_factory.mktemp("books"), markup="1.37").serve("--no-worker")
    site.subject = tenant = site.tenant(
        "500", name="Čapek & <Söhne>", timezone="America/Los_Angeles"
    )
    now = utcnow()

    def sample(n):
        common = {
            "occurred_at": now - n // 3 * timedelta(hours=2),
            "user": f"u{n % 7}" if n % 5 else None,
        }
        common["tags"] = [f"t{n % 3}", "all"] if n % 4 else None
        if n % 6 == 0:
            return event(tenant, n % 9 + 1, f"e{n}", **common)
        counts = {"input": n * 7 + 1, "cache_read": n % 13 * 11, "output": n % 17}
        return turn(
            tenant,
            event_id=f"e{n}",
            model=["penny", "model"][n % 2],
            tokens=counts if n % 50 != 1 else None,
            **common,
        )

    site.billing.debit(map(sample, range(1500)))
    site.roll_up()
    site.billing.debit(map(sample, range(1500, 2300)))
    advisor = {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 7}
    rich = {
        "input_tokens": 3,
        "cache_creation": {"ephemeral_1h_input_tokens": 9},
        "server_tool_use": {"web_search_requests": 1},
    }
    site.billing.debit(
        [turn(tenant, "0.01", text, user=text, tags=[text]) for text in HOSTILE]
        + [
            turn(
                tenant,
                provider="anthropic",
                model="claude-sonnet-4-6",
                tokens=None,
                usage=rich | {"iterations": [advisor]},
            ),
            turn(
                tenant,
                provider="openrouter",
                model="any",
                tokens=None,
                usage={"prompt_tokens": 5, "cost": 0.0123},
            ),
        ]
    )
    site.stripe_account.api.refunds.create(
        {"payment_intent": site.top_up(tenant, "20").payment_intent, "amount": 500}
    )
    site.owner = site.browser("owner", tenant)
    yield site
    site.close()


TODAY = utcnow().date()
FILTERS = [
    {},
    {"from": TODAY - 40 * DAY, "to": TODAY - 9 * DAY},
    {"model": "model"},
    {"meter": "page", "user": "u3"},
    {"user": "u1", "from": TODAY - 20 * DAY},
    {"tag": "t2", "model": "penny"},
    {"tag": "t1", "user": "u2"},
    {"estimated": "true"},
    {"estimated": "false", "late": "false", "tag": "all"},
    {"event_id": "e2000", "tag": "t2"},
    {"event_id": "e77"},
    {"user": " =1+1"},
    {"model": "unused"},
]


@pytest.mark.parametrize("wanted", FILTERS, ids=str)
def test_a_filters_page_export_ledger_and_api_have_the_same_total(books, wanted):
    base = f"/t/{books.subject.id}"
    everything = books.api.all(f"/v1/tenants/{books.subject.id}/usage", limit=1000)

    def matches(row):
        day = day_of(datetime.fromisoformat(row["occurred_at"]), books.subject.zone)
        facts = {
            "meter": row["event_type"],
            "estimated": str(row["estimated"]).lower(),
            "late": "false",
        }
        return all(
            day >= value
            if name == "from"
            else day <= value
            if name == "to"
            else value in row["tags"]
            if name == "tag"
            else (row | facts)[name] == value
            for name, value in wanted.items()
        )

    expected = [row for row in everything if matches(row)]
    total = sum(Decimal(row["charge"]) for row in expected)
    exported = rows_of(books.owner.get(f"{base}/usage.csv", params=wanted))

    assert books.api.all(f"/v1/tenants/{books.subject.id}/usage", limit=300, **wanted) == expected
    assert [row["id"] for row in exported] == [row["id"] for row in expected]
    assert sum(Decimal(row["charge"]) for row in exported) == total
    assert total_on(books.owner.get(f"{base}/usage", params=wanted).text) == total
    if wanted.keys() - {"from", "to"}:
        assert total_on(books.owner.get(f"{base}/ledger", params=wanted).text) == -total
        assert (
            sum(
                Decimal(r["amount"])
                for r in rows_of(books.owner.get(f"{base}/ledger.csv", params=wanted))
            )
            == -total
        )


def test_the_ledger_the_statement_and_every_report_agree(books):
    tenant, staff = books.subject, books.browser("support")
    base, month = f"/t/{tenant.id}", f"{day_of(utcnow(), tenant.zone):%Y-%m}"
    spent = sum(Decimal(row["charge"]) for row in rows_of(books.owner.get(f"{base}/usage.csv")))
    balance = Decimal(books.balance(tenant)).scaleb(-9)
    assert balance == 520 - spent - 5

    assert (
        sum(Decimal(row["amount"]) for row in rows_of(books.owner.get(f"{base}/ledger.csv")))
        == balance
    )
    assert total_on(books.owner.get(f"{base}/ledger").text) == balance
    assert total_on(books.owner.get(f"{base}/ledger?kind=usage").text) == -spent
    page = books.owner.get(f"{base}/statements/{month}").text
    assert amounts_on(page)[:5] == [
        0,
        520,
        -spent,
        -5,
        balance,
    ]
    pdf = (
        PdfReader(io.BytesIO(books.owner.get(f"{base}/statements/{month}.pdf").content))
        .pages[0]
        .extract_text()
    )
    assert all(
        text in pdf
        for text in (tenant.name, str(balance.normalize()), re.search(r'"digest">(\w+)', page)[1])
    )
    [(cost,)] = books.sql(
        "SELECT sum(cost) / 1e9 FROM usage_events WHERE tenant = %s", [tenant.key]
    )
    [(meters,)] = books.sql(
        "SELECT coalesce(sum(charge) / 1e9, 0) FROM usage_events WHERE units > 0"
    )
    for grouping in ("month", "model", "tenant"):
        report = rows_of(staff.get(f"/staff/finance/{grouping}.csv"))
        assert [
            sum(Decimal(row[name] or 0) for row in report)
            for name in ("revenue", "provider_cost", "margin")
        ] == [spent, cost, spent - meters - cost]
    [takings] = rows_of(staff.get("/staff/finance/takings.csv"))
    assert (takings["cash"], takings["promotions"], takings["credit_reversed"]) == (
        "520.00",
        "0.00",
        "5.00",
    )


def test_each_exported_row_has_enough_to_recompute_its_charge(books):
    rows = rows_of(books.owner.get(f"/t/{books.subject.id}/usage.csv"))
    assert {bool(row["other_charges"]) for row in rows} == {True, False}
    for row in rows:
        value = {
            name: Decimal(text or 0)
            for name, text in row.items()
            if re.search("tokens|price|units|charge", name)
        }
        tokens = sum(
            value[f"{k}_tokens"] * value[f"{k}_price_per_million"]
            for k in ("input", "cache_read", "cache_write", "output")
        )
        exact = max(
            tokens / 10**6 + value["units"] * value["unit_price"] + value["other_charges"],
            value["minimum_charge"],
        )
        assert 0 <= value["charge"] - exact < Decimal("3e-9"), row


def test_the_cached_turn_exports_with_its_prices(site):
    tenant = site.tenant("1")
    site.billing.debit(
        [
            turn(
                tenant,
                model="model",
                tokens={"input": 10_000, "cache_read": 90_000, "output": 1000},
            )
        ]
    )
    [row] = rows_of(site.browser("viewer", tenant).get(f"/t/{tenant.id}/usage.csv"))
    shown = [
        row[f"{kind}_{what}"]
        for kind in ("input", "cache_read", "output")
        for what in ("tokens", "price_per_million")
    ]
    assert (shown, row["charge"]) == (["10000", "3", "90000", "0.3", "1000", "15"], "0.072")


def test_text_stays_text_in_spreadsheets_and_pages(books):
    rows = rows_of(books.owner.get(f"/t/{books.subject.id}/usage.csv"))
    for text in HOSTILE:
        cell = f"'{text}" if text.strip()[0] in "=+-@" else text
        assert [(r["user"], r["tags"]) for r in rows if r["event_id"] == cell] == [(cell, cell)]
    page = books.owner.get(f"/t/{books.subject.id}/usage").text
    assert "<script>alert" not in page
    assert "<script>alert(1)</script>" in unescape(page)
    assert export.table_csv(["a"], [["=1"], [export.Number("-1")]]).endswith("'=1\r\n-1\r\n")


def test_an_export_in_many_chunks_loses_and_repeats_nothing(books, monkeypatch):
    def text():
        reader = lambda: books.runtime.portal.transaction(tenant=books.subject.key)  # noqa: E731
        with reader() as tx:
            names = model_names.of_tenant(tx, Edition(tx, 0), books.subject)
        span = ledger.Range(books.subject.key, 0, 10**6)
        return "".join(
            [
                *export.usage_csv(reader, books.subject, names, Filter()),
                *export.ledger_csv(reader, span),
            ]
        )

    whole = text()
    monkeypatch.setattr(export, "CHUNK", 101)
    assert text() == whole


@pytest.mark.parametrize("busy", [False, True])
def test_a_long_read_rests_only_while_the_server_writes_heavily(books, monkeypatch, busy):
    rests = []
    monkeypatch.setattr(pacing, "time", Mock(monotonic=count(step=60).__next__, sleep=rests.append))
    monkeypatch.setattr(pacing, "BUSY_WRITES_A_SECOND", 0 if busy else 10**9)

    with pacing.giving_way(books.runtime.portal.transaction(read_only=True)):
        books.billing.debit([turn(books.tenant("1"))])

    assert rests == ([240] if busy else [])


@pytest.mark.parametrize("path", ["usage", "ledger"])
def test_paging_either_way_visits_every_row_once(books, path):
    def walk(query, relation):
        seen, url = [], f"/t/{books.subject.id}/{path}?tag=t1&{query}"
        while url:
            page = books.owner.get(unescape(url)).text
            seen.append(re.findall(rf'<a href="[^"]+/{path}/(\w+)"><time', page))
            url = (re.findall(rf'href="([^"]+)" rel="{relation}"', page) or [None])[0]
        return seen

    down, up = walk("", "next"), walk("after=end", "prev")
    assert [i for page in down for i in page] == [i for page in reversed(up) for i in page]
    assert len({i for page in down for i in page}) == 575


def test_filter_dates_are_read_as_people_type_them(books):
    def shown(text):
        return books.owner.get(f"/t/{books.subject.id}/usage", params={"from": text})

    day = previous_month(month_of(TODAY)).replace(day=23)
    spellings = [
        f"{day}",
        f" {day:%Y/%m/%d} ",
        f"{day:%d %b %Y}",
        f"{day:%d.%m.%Y}",
        f"{day:%m/%d/%Y}",
        f"{day:%B %d, %Y}",
    ]
    assert len({total_on(shown(text).text) for text in spellings}) == 1
    for unclear in ("01/02/2026", "March", "soon"):
        assert (shown(unclear).status_code, "not clearly one date" in shown(unclear).text) == (
            422,
            True,
        )


def test_a_statement_goes_by_posting_time_and_its_digest_exposes_a_rewrite(new_site):
    site = new_site().serve("--no-worker")
    tenant = site.tenant("100", timezone="Asia/Tokyo")
    site.billing.debit([turn(tenant, "0.01") for _ in range(2500)])
    this = month_of(day_of(utcnow(), tenant.zone))
    mine = f"WHERE tenant = {tenant.key}"
    site.tamper(
        f"UPDATE ledger_entries SET posted_at = %s {mine} AND seq <= 2101",
        [start_of(this, tenant.zone) - timedelta(microseconds=1)],
    )
    owner = site.browser("owner", tenant)

    def statement(month):
        page = owner.get(f"/t/{tenant.id}/statements/{month:%Y-%m}").text
        return amounts_on(page)[:5], re.search(r'"digest">(\w+)', page)[1]

    unsealed = statement(previous_month(this))
    site.roll_up()
    assert site.count("ledger_seals", tenant) == 2
    assert statement(previous_month(this)) == unsealed
    assert (unsealed[0], statement(this)[0]) == ([0, 100, -21, 0, 79], [79, 0, -4, 0, 75])
    check = ("verify", "--tenant", tenant.id, "--entry", "2101", "--digest", unsealed[1])
    assert site.cli(*check).returncode == 0

    site.tamper(f"UPDATE ledger_entries SET posted_at = '2020-01-01Z' {mine} AND seq = 1")
    assert "no longer has the digest" in site.cli("verify").stdout
    site.tamper(f"DELETE FROM ledger_seals {mine}")
    assert (site.cli("verify").returncode, site.cli(*check).returncode) == (0, 1)


def test_the_digest_is_as_documented(site):
    tenant = site.tenant("1")
    site.billing.debit([turn(tenant)])
    block = bytes(32)
    for entry in reversed(site.api.all(f"/v1/tenants/{tenant.id}/ledger")):
        micros = (
            datetime.fromisoformat(entry["posted_at"]) - datetime(2000, 1, 1, tzinfo=UTC)
        ) // timedelta(microseconds=1)
        numbers = (
            entry["seq"],
            int(entry["id"][12:], 16),
            usd(entry["amount"]),
            usd(entry["balance_after"]),
            micros,
        )
        block += struct.pack(">5q", *numbers) + entry["kind"].encode() + b"\0"
    with site.staff() as tx:
        assert digest.up_to(tx, tenant.key, 2) == hashlib.sha256(block).digest()
