"""What PostgreSQL itself refuses, and what `verify` finds when a superuser goes past it."""

import importlib
import pkgutil
import types

import msgspec
import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

import engine
import portal
from engine.admin.owner import as_owner
from engine.core.models.base import Base
from engine.core.periods import month_of, previous_month, utcnow
from engine.core.plain_sql import Row
from engine.invoicing import closing
from portal import app
from tests.harness import CITUS_URL, event, turn

ROLES = ("portal", "ingest", "payments")
REFUSALS = (psycopg.errors.InsufficientPrivilege, psycopg.IntegrityError)
APPEND_ONLY = {
    "ledger_entries": "amount",
    "usage_events": "charge",
    "accruals": "id",
    "payments": "paid",
    "prices": "model",
    "price_rates": "input",
    "meters": "unit_price",
    "exchange_rates": "per_usd",
    "rate_cards": "markup",
    "rate_card_choices": "rate_card",
    "deployment": "payments",
    "invoices": "total",
    "ledger_seals": "digest",
    "audit_log": "actor",
}
POST = "SELECT post_usage({route}, ARRAY[{t}])"


def usage_row(**change):
    row = {
        "tenant": "{t}",
        "id": 900,
        "entry_id": 900,
        "event_id": "'forged'",
        "item": "'penny'",
        "occurred_at": "now()",
        "day": "current_date",
        "estimated": "false",
        "late": "false",
        "cost": 100,
        "markup": 1,
        "charge": 100,
    } | change
    pairs = ", ".join(f"'{name}', {value}" for name, value in row.items())
    return f"SELECT insert_usage({{route}}, ARRAY[{{t}}], json_build_array(json_build_object({pairs})))"


def entry(kind, amount, usage_id="NULL", topup="NULL"):
    return f"""INSERT INTO ledger_entries
                   (tenant, id, seq, kind, amount, balance_after, posted_at, usage_id, topup_id)
               VALUES ({{t}}, 900, 3, '{kind}', {amount}, 1, now(), {usage_id}, {topup})"""


FORBIDDEN = {
    "set a balance": ["UPDATE wallets SET balance = balance + 1 WHERE tenant = {t}"],
    "rewind a wallet": ["UPDATE wallets SET last_id = 0, last_seq = 0 WHERE tenant = {t}"],
    "forgive accrued usage": ["UPDATE wallets SET accrued = 0 WHERE tenant = {t}"],
    "delete a wallet": ["DELETE FROM wallets WHERE tenant = {t}"],
    "open a wallet with money": [
        "INSERT INTO wallets (tenant, postpaid, balance) VALUES (7, false, 5)"
    ],
    "usage without its debit": [usage_row()],
    "usage that goes past the gate": ["INSERT INTO usage_events (tenant) VALUES ({t})"],
    "usage on a top-up's entry": [usage_row(id=1, entry_id=1)],
    "usage on a refund's entry": [
        usage_row(id=3, entry_id=3),
        "SELECT post_payment({t}, '{paid}', 1, 0)",
    ],
    "usage with the last number there is": [usage_row(id=2**63 - 1, entry_id=2**63 - 1), POST],
    "usage with a time of its own choosing": [usage_row(recorded_at="'2020-01-01Z'"), POST],
    "usage that claims to have been unpaid": [usage_row(reported_at="now()"), POST],
    "forgive an unpaid turn": ["DELETE FROM unpaid_turns"],
    "usage that names no debit": [usage_row(entry_id="NULL"), POST],
    "usage that borrows another's debit": [usage_row(entry_id=2), POST],
    "postpaid usage on a prepaid wallet": [usage_row(entry_id="NULL", accrual_id=900), POST],
    "a debit without its usage": [entry("usage", -100, 900)],
    "a debit of another amount": [usage_row(), entry("usage", -1, 900)],
    "a debit below zero": [usage_row(cost=10**10, charge=10**10), POST],
    "another markup": [usage_row(markup=2, charge=200), POST],
    "no markup": [usage_row(markup="NULL"), POST],
    "a charge that its cost does not give": [usage_row(charge=1), POST],
    "a free turn": [usage_row(cost=0, charge=0), POST],
    "a negative charge": [usage_row(cost=-5, charge=-5), POST],
    "an estimate under the minimum": [usage_row(estimated="true", minimum=100), POST],
    "an event for another amount": [
        usage_row(meter_id=1, units=2, unit_price=0.01, markup="NULL"),
        POST,
    ],
    "a credit entry": [entry("topup", 100, topup="'{open}'")],
    "a credit without its payment": ["SELECT post_payment({t}, '{open}', 0, 0)"],
    "a credit above face value": ["SELECT post_payment({t}, '{paid}', -1, 0)"],
    "a reversal above face value": ["SELECT post_payment({t}, '{paid}', 1000000000, 1)"],
    "a payment short of face value": [
        "INSERT INTO payments VALUES ({t}, '{open}', 'pi_x', 1, 0, 0)",
        "SELECT post_payment({t}, '{open}', 0, 0)",
    ],
    "a larger face value": ["UPDATE topups SET amount = 5 WHERE tenant = {t}"],
    "a pretended refund": ["UPDATE topups SET refunded = 5 WHERE tenant = {t}"],
    "a new markup": ["INSERT INTO rate_cards VALUES (9, 'default', now(), 9, 1, '{{}}', '{{}}')"],
    "unpin the markup": ["ALTER TABLE usage_events DROP CONSTRAINT markup_is_pinned"],
    "switch the checks off": ["SET session_replication_role = replica"],
    "shadow a table": ["CREATE TEMP TABLE wallets (tenant int)"],
} | {
    f"{verb} {table}": [statement]
    for table, column in APPEND_ONLY.items()
    for verb, statement in [
        ("update", f"UPDATE {table} SET {column} = {column}"),
        ("delete from", f"DELETE FROM {table}"),
        ("truncate", f"TRUNCATE {table} CASCADE"),
    ]
}


@pytest.fixture(scope="module")
def names(site):
    tenant = site.tenant()
    paid = site.top_up(tenant, "1")
    site.billing.debit([turn(tenant)])
    unpaid = site.start_topup(tenant, "5")
    return {
        "t": tenant.key,
        "route": tenant.key if CITUS_URL else "NULL",
        "paid": paid.id,
        "open": unpaid.id,
    }


def attempt(site, role, statements, names, commit=True):
    with psycopg.connect(site.urls[role]) as connection:
        connection.execute("SET LOCAL turnledger.staff = 'on'")
        for statement in statements:
            connection.execute(statement.format(**names))
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
        if not commit:
            connection.rollback()


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("deed", FORBIDDEN)
def test_postgresql_refuses(site, names, role, deed):
    with pytest.raises(REFUSALS):
        attempt(site, role, FORBIDDEN[deed], names)


def test_only_the_right_roles_may_debit_or_credit(site, names):
    credit = [
        "INSERT INTO payments VALUES ({t}, '{open}', 'pi_x', 5000000000, 0, 0)",
        "SELECT post_payment({t}, '{open}', 0, 0)",
    ]

    def allowed(role, statements):
        try:
            attempt(site, role, statements, names, commit=False)
        except psycopg.errors.InsufficientPrivilege:
            return False
        return True

    assert [allowed(role, [usage_row(), POST]) for role in ROLES] == [False, True, True]
    assert [allowed(role, credit) for role in ROLES] == [False, False, True]
    assert [allowed(role, ["SELECT post_payment({t}, '{paid}', 0, 0)"]) for role in ROLES] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("table", APPEND_ONLY)
def test_even_the_owner_cannot_rewrite_by_a_slip(site, table):
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
        site.sql(f"DELETE FROM {table}")


def test_the_portal_role_sees_one_tenant_or_all_or_nothing(site, names):
    other = site.tenant("1")
    tables = site.sql(
        """SELECT table_name, (SELECT relrowsecurity FROM pg_class WHERE relname = table_name),
                  has_any_column_privilege(current_database() || '_portal', quote_ident(table_name), 'SELECT')
           FROM information_schema.columns WHERE table_schema = 'public' AND column_name = 'tenant'"""
    )
    assert [table for table, sealed, _ in tables if not sealed] == []
    readable = [table for table, _, granted in tables if granted]
    assert len(readable) > 20
    for table in readable:

        def seen(table=table, **scope):
            with site.runtime.portal.transaction(**scope) as tx:
                return {key for (key,) in tx.plain.tuples(f"SELECT DISTINCT tenant FROM {table}")}

        assert seen() == set(), table
        assert seen(tenant=names["t"]) <= {names["t"]}, table
        if table in ("wallets", "ledger_entries", "topups"):
            assert seen(tenant=names["t"]) == {names["t"]}
            assert seen(staff=True) >= {names["t"], other.key}
    with site.runtime.portal.transaction(tenant=names["t"]) as tx:
        assert (
            tx.plain.run("UPDATE wallets SET suspended = true WHERE tenant = %s", [other.key]) == 0
        )


def test_every_model_agrees_with_the_migrations(site):
    for package in (engine, portal):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "models" in module.name:
                importlib.import_module(module.name)

    def declared(item, name, kind, reflected, counterpart):
        """Indexes are in the migrations alone, and the stand-in keeps its own table."""
        return kind not in ("index", "unique_constraint") and name != "sandbox_objects"

    with as_owner(site.owner_url) as tx:
        connection = tx.connection()
        context = MigrationContext.configure(connection, opts={"include_object": declared})
        assert compare_metadata(context, Base.metadata) == []
        for name, table in Base.metadata.tables.items():
            key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert set(key) == {column.name for column in table.primary_key}, name


def test_every_row_that_plain_sql_carries_agrees_with_its_table(site):
    assert app  # Importing it defines every row.

    def descendants(base):
        return [found for child in base.__subclasses__() for found in (child, *descendants(child))]

    columns = site.sql(
        """SELECT table_name, column_name, data_type, is_nullable = 'YES'
           FROM information_schema.columns WHERE table_schema = 'public'"""
    )
    stored = {(table, column): (kind, nullable) for table, column, kind, nullable in columns}
    kinds = {
        "int": {"integer", "bigint", "numeric"},
        "str": {"text"},
        "bool": {"boolean"},
        "bytes": {"bytea"},
        "Decimal": {"numeric"},
        "date": {"date"},
        "datetime": {"timestamp with time zone"},
    }
    models = descendants(Row)
    assert models
    for model in models:
        for field in msgspec.structs.fields(model):
            kind, nullable = stored[model.table, field.name]
            options = (
                field.type.__args__ if isinstance(field.type, types.UnionType) else (field.type,)
            )
            assert kind in kinds.get(options[0].__name__, {"jsonb", "ARRAY"}), (model, field.name)
            assert not nullable or type(None) in options, (model, field.name)


TAMPERING = {
    "UPDATE wallets SET balance = balance + 1 {mine}": "the wallet holds",
    "UPDATE wallets SET accrued = 5 {mine}": "has accrued",
    "UPDATE wallets SET last_id = 3 {mine}": "never posted",
    "UPDATE ledger_entries SET amount = amount + 1 {mine} AND id = 3": "3 has a balance that does not follow",
    "UPDATE ledger_entries SET seq = seq + 1 {mine} AND id >= 3": "3 follows a gap",
    "DELETE FROM ledger_entries {mine} AND id = 4": "4 has no ledger entry",
    "DELETE FROM usage_events {mine} AND id = 3": "3 has no usage row",
    "UPDATE usage_events SET charge = 5, cost = 5 {mine} AND id = 2": "2 and its ledger entry differ",
    "UPDATE usage_events SET input = input - 1 {mine} AND id = 2": "2 has a cost that its counts",
    "UPDATE usage_events SET units = 1, unit_price = 0.05 {mine} AND id = 4": "4 has a charge that its meter",
    "UPDATE usage_events SET recorded_at = '2020-01-01' {mine} AND id = 3": "3 has a markup or",
    "DELETE FROM payments {mine}": "credited without a payment",
    "UPDATE payments SET paid = 1 {mine}": "not paid in its face value",
    "UPDATE topups SET refunded = 1 {mine}": "do not match its payment",
}


def test_verify_names_the_first_row_that_a_superuser_altered(new_site):
    site = new_site()
    expected = {}
    for statement, complaint in TAMPERING.items():
        tenant = site.tenant("1")
        site.billing.debit([turn(tenant), turn(tenant), event(tenant, 5)])
        assert site.faults(tenant) == []
        site.tamper(statement.format(mine=f"WHERE tenant = {tenant.key}"))
        expected[tenant.id] = complaint
    postpaid = site.tenant(postpaid=True)
    site.billing.debit([event(postpaid)])
    closing.close(
        site.runtime.payments, postpaid, previous_month(month_of(utcnow().date())), utcnow()
    )

    result = site.cli("verify")

    found = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert (result.returncode, found.keys()) == (1, expected.keys())
    for tenant_id, complaint in expected.items():
        assert complaint in found[tenant_id]
