"""Keys, the contract's errors and limits, lists, and input that tries to do harm."""

import http.client
import json
import unicodedata
from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.core.periods import utcnow
from engine.errors import Problem
from engine.metering.requests import Turn, parse_event, parse_hold, parse_turn
from engine.money import Currency, format_amount, parse_amount
from portal import form_values
from tests.callers import Api
from tests.harness import TURNLEDGER, event, eventually, hold, race, run_cli, turn, unique, usd


@pytest.fixture(scope="module")
def tenant(site):
    return site.tenant("100")


def problem(reply):
    body = reply.json()
    assert reply.headers["content-type"] == "application/problem+json"
    assert body["status"] == reply.status_code
    return reply.status_code, body["code"], body.get("field")


def test_keys_are_scoped_hashed_and_revoked_within_seconds(site, tenant):
    made = site.cli("keys", "create", "--name", "app", "--scope", "ingest")
    ingest, read = Api(site.url, made.stdout.strip()), Api(site.url, site.new_key("read"))
    wallet = f"/v1/tenants/{tenant.id}/wallet"

    assert ingest.post("/v1/turns", turn(tenant)).status_code == 201
    assert read.get(wallet).ok
    assert problem(ingest.get(wallet))[:2] == (403, "forbidden")
    assert problem(read.post("/v1/turns", turn(tenant)))[:2] == (403, "forbidden")
    assert problem(read.post("/v1/tenants", {"id": "x", "name": "x"}))[:2] == (403, "forbidden")
    for wrong in ("", "tl_nope", ingest.key + "x", "é"):
        assert problem(Api(site.url, wrong).post("/v1/turns", turn(tenant)))[:2] == (
            401,
            "unauthorized",
        )
    assert ingest.key[16:] not in str(site.sql("SELECT api_keys::text FROM api_keys"))

    assert site.cli("keys", "revoke", ingest.key).returncode == 0
    eventually(lambda: ingest.post("/v1/turns", turn(tenant, "0.000001")).status_code == 401, 5)


def test_a_key_tied_to_a_tenant_cannot_tell_others_from_nothing(site, tenant):
    other = site.tenant("1")
    tied = Api(site.url, site.new_key("ingest", "manage", tenant=tenant))
    topup = site.api.all(f"/v1/tenants/{other.id}/topups")[0]["id"]

    for path in (
        "",
        "/wallet",
        "/ledger",
        "/usage",
        "/usage/summary",
        "/topups",
        "/invoices",
        "/budgets",
    ):
        assert tied.get(f"/v1/tenants/{tenant.id}{path}").ok
        hidden, unknown = (tied.get(f"/v1/tenants/{name}{path}") for name in (other.id, "nobody"))
        assert (hidden.status_code, hidden.text) == (404, unknown.text)
    assert tied.get(f"/v1/tenants/{tenant.id}/topups/{topup}").status_code == 404
    unknown = site.api.post("/v1/turns", turn(other) | {"tenant": "nobody"})
    assert (
        tied.post("/v1/turns", turn(other)).text
        == tied.post("/v1/holds", hold(other)).text
        == unknown.text
    )
    assert {
        tied.post(f"/v1/{path}", {}).status_code for path in ("prices", "meters", "tenants")
    } == {403}
    assert site.balance(other) == usd("1")


def test_creating_a_tenant_is_idempotent(site):
    new = {
        "id": unique("Acme_1.x"),
        "name": "Acme",
        "timezone": "europe/paris",
        "email": " A@Example.com ",
    }

    replies = race(6, lambda _: site.api.post("/v1/tenants", new))

    assert sorted(reply.status_code for reply in replies) == [200] * 5 + [201]
    assert (
        replies[0].json().items() >= {"timezone": "Europe/Paris", "email": "a@example.com"}.items()
    )
    assert problem(site.api.post("/v1/tenants", new | {"billing": "postpaid"})) == (
        409,
        "conflict",
        "billing",
    )
    for field, value in [
        ("id", "a/b"),
        ("id", ".."),
        ("timezone", "Mars"),
        ("email", "a@b, c@d"),
        ("name", " "),
    ]:
        assert problem(site.api.post("/v1/tenants", new | {field: value})) == (
            422,
            "invalid_request",
            field,
        )


@pytest.mark.parametrize(
    ("change", "field"),
    [
        *(
            ({"event_id": bad}, "event_id")
            for bad in (None, "", "  ", "\u00a0", "a\n", "a\0", "x" * 256, 7)
        ),
        ({"tokens": {"input": -1}}, "tokens.input"),
        ({"tokens": {"input": 10**9 + 1}}, "tokens.input"),
        ({"tokens": {"input": 1.5}}, "tokens.input"),
        ({"tokens": {"input": True}}, "tokens.input"),
        ({"tokens": {"inputs": 1}}, "tokens.inputs"),
        ({"usage": {"prompt_tokens": 1}}, "tokens"),
        ({"charge": "0.01"}, "charge"),
        ({"tags": ["t"] * 21}, "tags"),
        ({"tags": [""]}, "tags[0]"),
        ({"service_tier": "prioirty"}, "service_tier"),
        ({"occurred_at": "2026-12-01T10:00:00"}, "occurred_at"),
        ({"occurred_at": "0001-01-01T00:00:00+14:00"}, "occurred_at"),
        ({"occurred_at": (utcnow() - timedelta(days=401)).isoformat()}, "occurred_at"),
        ({"occurred_at": (utcnow() + timedelta(hours=3)).isoformat()}, "occurred_at"),
    ],
)
def test_a_bad_turn_names_the_field_at_fault(site, tenant, change, field):
    assert problem(site.api.post("/v1/turns", turn(tenant) | change)) == (
        422,
        "invalid_request",
        field,
    )


@pytest.mark.parametrize(
    "amount", [10, 1.5, "1e3", "-5", "0.49", "1000000", "1.005", "9" * 25, "", "NaN", "١٠"]
)
def test_a_top_up_amount_must_be_a_payable_decimal_string(site, tenant, amount):
    reply = site.api.post(f"/v1/tenants/{tenant.id}/topups", {"amount": amount})
    assert problem(reply) == (422, "invalid_request", "amount")


def test_prices_and_meters_must_be_above_zero_and_storable(site, tenant):
    def price(**rates):
        return site.api.post("/v1/prices", {"provider": "own", "model": "m", "per_million": rates})

    assert problem(price(input="0", output="1"))[2] == "per_million.input"
    assert problem(price(input="1", output="-1"))[2] == "per_million.output"
    assert (
        problem(site.api.post("/v1/meters", {"event_type": "m", "unit_price": "0"}))[2]
        == "unit_price"
    )
    assert (
        site.api.post("/v1/meters", {"event_type": "Gold", "unit_price": "9000000000"}).status_code
        == 201
    )
    assert problem(site.api.post("/v1/events", event(tenant, 2, event_type="gold")))[2] == "units"
    assert (
        problem(site.api.post("/v1/events", event(tenant, event_type="tin")))[1] == "unknown_meter"
    )


def test_limits_hold_at_their_edges(site, tenant):
    edge = turn(
        tenant, "0.000001", "é" * 255, tags=[f"{n}{'😀' * 250}" for n in range(20)], user="😀" * 255
    )
    assert site.api.post("/v1/turns", edge).status_code == 201
    site.roll_up()
    items = [turn(tenant, "0.000001") for _ in range(1001)]
    assert problem(site.api.post("/v1/turns/batch", {"items": items})) == (
        422,
        "invalid_request",
        "items",
    )
    assert len(site.api.post("/v1/turns/batch", {"items": items[1:]}).json()["results"]) == 1000
    assert site.api.post("/v1/turns/batch", {"items": []}).json() == {"results": []}

    body = json.dumps(turn(tenant, "0.000001")).encode().ljust(4 * 1024 * 1024)
    assert site.api.post("/v1/turns", data=body).status_code == 201
    assert site.api.post("/v1/turns", data=iter([body[:99], body[99:200]])).status_code == 200


@pytest.mark.parametrize("path", ["/v1/turns", "/v1/tenants", "/webhooks/stripe", "/login"])
def test_an_oversized_body_is_refused_whether_or_not_it_is_sent(site, path):
    connection = http.client.HTTPConnection("127.0.0.1", site.server.port, timeout=10)
    connection.request(
        "POST", path, headers={"Content-Length": str(10**10), "Authorization": f"Bearer {site.key}"}
    )
    reply = connection.getresponse()
    assert (reply.status, json.load(reply)["code"]) == (413, "too_large")
    connection.close()
    for body in (b" " * 4_194_305, b" " * 20_000_000, iter([b" " * 1_000_000] * 9)):
        assert site.api.post(path, data=body).status_code == 413


HOSTILE = [
    b"",
    b"[" * 2_000_000,
    b'{"usage":' + b'{"a":' * 500_000,
    b'{"items":[' + b"[]," * 1_300_000 + b"[]]}",
    b'{"tenant":"\\ud800"}',
    b'{"tenant":"\xff\xfe"}',
    b'{"tenant":"a\x00"}',
    b'{"tokens":{"input":' + b"9" * 1_000_000 + b"}}",
    b'{"tokens":{"input":1e999}}',
    b'{"' + b"k" * 1_000_000 + b'":1}',
]


def test_hostile_bodies_get_a_4xx_in_bounded_memory_and_harm_no_neighbour(site, tenant):
    paths = ["/v1/turns", "/v1/turns/batch", "/v1/events", "/v1/holds", "/v1/tenants", "/v1/prices"]
    before = site.count("usage_events", tenant)

    def send(n):
        hostile = [site.api.post(path, data=HOSTILE[n]) for path in paths]
        assert max(len(reply.content) for reply in hostile) < 1000
        return {reply.status_code for reply in hostile}, site.api.post(
            "/v1/turns", turn(tenant)
        ).status_code

    assert race(len(HOSTILE), send) == [({422}, 201)] * len(HOSTILE)
    assert site.count("usage_events", tenant) == before + len(HOSTILE)
    assert site.server.peak_megabytes() < 600


def test_a_hostile_item_fails_alone(site, tenant):
    deep = {"prompt_tokens": 1, "prompt_tokens_details": {}}
    poisons = [
        turn(tenant, event_id="half \ud83d"),
        turn(tenant, user="nul \0"),
        turn(tenant, tokens={"input": 10**400}),
        turn(tenant, tokens=None, provider="openrouter", usage=deep | {"cost": 1e300}),
        turn(
            tenant, tokens=None, usage={"iterations": [{"type": "advisor_message", "model": "\0"}]}
        ),
        None,
    ]
    items = [item for poison in poisons for item in (poison, turn(tenant))]

    results = site.api.post("/v1/turns/batch", {"items": items}).json()["results"]

    assert [result["status"] for result in results] == [422, 201] * len(poisons)


_text = st.text(st.characters(), max_size=12)
_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _text,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            _text | st.sampled_from(["prompt_tokens", "iterations", "cost", "promptTokenCount"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


@settings(max_examples=600)
@given(
    st.dictionaries(
        st.sampled_from([*Turn.__struct_fields__, "units", "ttl_seconds"]), _json, max_size=2
    ),
    st.binary(max_size=3),
    st.integers(0, 200),
)
def test_the_request_parsers_raise_only_problems(change, noise, place):
    body = json.dumps(
        {"tenant": "t", "event_id": "e", "provider": "openrouter", "model": "m"} | change
    ).encode()
    for parse in (parse_turn, parse_event, parse_hold):
        for given_body in (body, body[:place] + noise + body[place:]):
            try:
                parsed = parse(given_body, utcnow())
            except Problem:
                continue
            assert "\0" not in parsed.event_id
            assert parsed.event_id.encode().strip()


@settings(max_examples=500)
@given(st.text("0123456789.,$ -e'€١", max_size=14) | _text, st.integers(0, 10**15))
def test_the_amount_parsers_give_an_exact_amount_or_a_problem(text, nanos):
    assert parse_amount(format_amount(nanos), "amount") == nanos
    try:
        amount = form_values.amount(text, "amount", Currency("USD"))
    except Problem:
        return
    digits = "".join(filter(str.isdigit, unicodedata.normalize("NFKC", text)))
    assert str(amount).strip("0") == digits.strip("0")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *[("$1,000.50", "1000.50"), (" 20 ", "20"), ("20,50", "20.50"), ("1.000,50", "1000.50")],
        *[
            ("1 000", "1000"),
            ("1'000.5", "1000.5"),
            ("$1,000", "1000"),
            ("20 usd", "20"),
            (".5", "0.5"),
        ],
        *[("1,000,000", "1000000"), ("0.125", "0.125"), ("２０", "20"), ("US$ 5.", "5")],
        *[
            (unclear, None)
            for unclear in ("1,000", "1.000", "1,2,3", "1 0", "€20", "-5", "1e3", "", "1.5.0")
        ],
    ],
)
def test_amounts_are_read_as_people_type_them(text, meant):
    if meant is None:
        with pytest.raises(Problem):
            form_values.amount(text, "amount", Currency("USD"))
    else:
        assert form_values.amount(text, "amount", Currency("USD")) == usd(meant)


def test_lists_page_by_cursor_newest_first_and_every_summary_has_the_same_total(site):
    tenant, now = site.tenant("10", timezone="Pacific/Auckland"), utcnow()

    def post(numbers):
        site.billing.debit(
            turn(tenant, "0.01", f"t{n}", model=["penny", "model"][n % 2])
            | {
                "occurred_at": now - timedelta(days=n // 2 * 5),
                "user": f"u{n % 5}" if n % 3 else None,
            }
            for n in numbers
        )

    post(range(20))
    site.roll_up()
    post(range(20, 41))
    base = f"/v1/tenants/{tenant.id}"

    rows, entries = site.api.all(f"{base}/usage", limit=3), site.api.all(f"{base}/ledger", limit=7)

    assert len({row["id"] for row in rows}) == 41
    assert rows == sorted(rows, key=lambda row: row["occurred_at"], reverse=True)
    assert [entry["seq"] for entry in entries] == list(range(42, 0, -1))
    days = [group["key"] for group in site.api.all(f"{base}/usage/summary", by="day", limit=4)]
    for dates, count in [
        ({}, 41),
        ({"from": days[17], "to": days[2]}, 32),
        ({"from": days[1], "to": days[1]}, 2),
    ]:
        listed = site.api.all(f"{base}/usage", **dates)
        for by in ("day", "model", "user"):
            groups = site.api.all(f"{base}/usage/summary", by=by, limit=1 + count // 20, **dates)
            assert sum(group["count"] for group in groups) == len(listed) == count
            assert sum(Decimal(g["charge"]) for g in groups) == sum(
                Decimal(r["charge"]) for r in listed
            )
    for bad in ({"limit": 0}, {"limit": 1001}, {"cursor": "x"}, {"from": "soon"}, {"limt": 5}):
        for path in ("usage", "ledger", "usage/summary", "topups", "invoices"):
            assert problem(site.api.get(f"{base}/{path}", **bad)) == (422, "invalid_request", *bad)


@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_mismatch_with_the_reference(new_site, tmp_path):
    site = new_site().serve("--no-worker")
    tenant = site.tenant("1000")
    site.billing.debit([turn(tenant), event(tenant)])
    (tmp_path / "schemathesis.toml").write_text(
        f"""[parameters]
"path.tenant" = "{tenant.id}"
"body.tenant" = "{tenant.id}"
"body.provider" = "test"
"body.model" = "model"
"body.event_type" = "page"
"""
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    result = run_cli(
        site.environment,
        *(
            "run",
            f"{site.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {site.key}",
            "--checks",
            checks,
        ),
        *(
            "--max-examples",
            "15",
            "--seed",
            "1",
            "--phases",
            "coverage,fuzzing",
            "--suppress-health-check",
            "all",
        ),
        program=TURNLEDGER.removesuffix("turnledger") + "schemathesis",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stdout[-6000:]
    assert site.count("usage_events", tenant) > 2
    assert site.faults() == []
