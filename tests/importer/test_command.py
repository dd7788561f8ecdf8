"""The import against a real server: the same totals however the file is saved, and only once."""

import csv
import io
import json

import pytest

from tests.harness import clean_environment, event, run_cli, turn, usd
from tests.importer.conftest import DAY, totals

HEADER = "tenant,event_id,provider,model,input,output,event_type,units,occurred_at,tags"
PAGES = "tenant,event_id,event_type,units"
EXPECTED = {"Billed": "3", "Duplicates": "0", "Refused": "0", "Charged": "1.309567"}


def sheet(tenant, separator=",", end="\n", number=str, when=None, header=HEADER):
    when = when or DAY.isoformat()
    rows = [
        header.split(","),
        [tenant.id, "a", "test", "penny", number(1234567), number(2000), "", "", when, "x;é"],
        [tenant.id, "b", "", "", "", "", "page", number(7), when, ""],
        [tenant.id, "c", "test", "penny", number(1000), number(0), "", "", when, ""],
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\n", end)


def usage(site, tenant):
    return site.api.all(f"/v1/tenants/{tenant.id}/usage")


SAVED = {
    "plain": sheet,
    "semicolons": lambda t: sheet(t, ";"),
    "tabs": lambda t: sheet(t, "\t"),
    "pipes": lambda t: sheet(t, "|"),
    "sep line": lambda t: "sep=;\r\n" + sheet(t, ";"),
    "decimal commas": lambda t: sheet(t, ";", number=lambda n: f"{n},00"),
    "grouped by commas": lambda t: sheet(t, number="{:,}".format),
    "grouped by points": lambda t: sheet(t, ";", number=lambda n: f"{n:,}".replace(",", ".")),
    "byte-order mark": lambda t: "\ufeff" + sheet(t),
    "crlf": lambda t: sheet(t, end="\r\n"),
    "cr": lambda t: sheet(t, end="\r"),
    "header case": lambda t: sheet(t, header=HEADER.title().replace("_", " ")),
    "header hyphens": lambda t: sheet(t, header=HEADER.upper().replace("_", "-")),
    "empty rows": lambda t: "\n" + sheet(t, end="\n,,,\n\n"),
    "title": lambda t: "Usage; by tenant, 2026\nTenant,all\n\n" + sheet(t),
    "trailing columns": lambda t: sheet(t, end=",,\n"),
    "day first": lambda t: sheet(t, when=f"{DAY:%d.%m.%Y %H:%M} UTC"),
    "month first": lambda t: sheet(t, when=f"{DAY:%m/%d/%Y %I:%M:%S %p} +0000"),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_the_file_is_saved_the_totals_are_the_same(site, importing, way):
    tenant = site.tenant(postpaid=True)

    result = importing(SAVED[way](tenant))

    assert (result.exit_code, totals(result)) == (0, EXPECTED)
    rows = {row["event_id"]: row for row in usage(site, tenant)}
    assert {row["occurred_at"][:16] for row in rows.values()} == {DAY.isoformat()[:16]}
    assert rows["a"]["tags"] == ["x", "é"]


def test_a_second_run_charges_nothing_and_neither_needs_a_database(site, tmp_path):
    tenant, path = site.tenant("5"), tmp_path / "usage.csv"
    path.write_text(sheet(tenant), encoding="utf-8")
    environment = clean_environment(TURNLEDGER_HOME=str(tmp_path / "nowhere"))

    first, second = (
        run_cli(environment, "import", path, "--url", site.url, "--key", site.key) for _ in "12"
    )

    assert (first.returncode, totals(first)) == (0, EXPECTED)
    assert second.returncode == 0
    assert totals(second) == {"Billed": "0", "Duplicates": "3", "Refused": "0", "Charged": "0.00"}
    assert site.balance(tenant) == usd("5") - usd("1.309567")
    assert list(tmp_path.iterdir()) == [path]


def test_another_encoding_is_named_as_the_cause_and_read_with_the_option(site, importing):
    content = sheet(site.tenant(postpaid=True)).encode("cp1252")

    assert "--encoding" in importing(content).stderr
    assert totals(importing(content, "--encoding", "cp1252")) == EXPECTED


def test_a_dry_run_applies_the_rules_and_sends_nothing(site, importing):
    tenant = site.tenant("5")
    more = f"{tenant.id},d,,,,,page,0\n{tenant.id},e,,,,,page,1,2001-01-01T00:00:00Z\n"

    result = importing(sheet(tenant) + more, "--dry-run")

    assert (result.exit_code, totals(result)["Valid"], totals(result)["Refused"]) == (1, "3", "2")
    assert "line 6: invalid_request: occurred_at must be at most 400 days" in result.stderr
    assert usage(site, tenant) == []
    assert importing(sheet(tenant), "--dry-run", key="").exit_code == 0


def test_refused_rows_are_inert_in_a_spreadsheet_and_can_be_corrected(site, importing, tmp_path):
    tenant = site.tenant(postpaid=True)
    rows = ["ok,page,1.000.000", "=1+1,pgae,1.000", "'@x,pgae,2", "ok,page,3", ",page,-1"]
    content = "event_id,meter,units\n" + "\n".join(rows)

    result = importing(content, "--tenant", tenant.id)

    path = tmp_path / "usage.refused.csv"
    text = path.read_text(encoding="utf-8-sig")
    refused = list(csv.DictReader(io.StringIO(text)))
    assert (result.exit_code, totals(result)["Refused"]) == (1, "4")
    assert [(r["import_line"], r["event_id"], r["units"]) for r in refused] == [
        ("3", "'=1+1", "1000"),
        ("4", "''@x", "2"),
        ("5", "ok", "3"),
        ("6", "", "'-1"),
    ]
    assert refused[0]["import_reason"].startswith("unknown_meter")
    assert refused[2]["import_reason"].startswith("event_conflict")

    path.write_text(text.replace("pgae", "page"), encoding="utf-8")
    again = importing(path, "--tenant", tenant.id)

    assert (totals(again)["Billed"], totals(again)["Charged"]) == ("2", "10.02")
    assert {row["event_id"] for row in usage(site, tenant)} == {"ok", "=1+1", "'@x"}


def test_json_lines_are_refused_as_json_lines(site, importing, tmp_path):
    tenant = site.tenant("1")
    items = [turn(tenant, "0.10"), event(tenant, 2, event_type="pgae"), event(tenant, 3)]
    broken = json.dumps(event(tenant, 4))[:-1]

    result = importing("\n".join([*map(json.dumps, items), broken]), name="log.jsonl")

    assert (totals(result)["Charged"], totals(result)["Refused"]) == ("0.13", "2")
    path = tmp_path / "log.refused.jsonl"
    mended = path.read_text().replace("pgae", "page").rstrip() + "}"
    assert [json.loads(line)["import_line"] for line in mended.splitlines()] == [2, 4]
    path.write_text(mended)
    assert totals(importing(path))["Charged"] == "0.06"


@pytest.mark.parametrize("target", ["usage.csv", "link.csv", "missing/refused.csv"])
def test_a_bad_place_for_refused_rows_stops_before_charging(site, importing, tmp_path, target):
    tenant = site.tenant(postpaid=True)
    (tmp_path / "link.csv").symlink_to(tmp_path / "usage.csv")

    result = importing(sheet(tenant), "--refused", tmp_path / target)

    assert (result.exit_code, usage(site, tenant)) == (1, [])
    assert "--refused" in result.stderr
    assert (tmp_path / "usage.csv").read_text(encoding="utf-8") == sheet(tenant)


@pytest.mark.parametrize(
    ("late", "value", "fix"),
    [
        ("z,1,01/02/2026 10:00Z", "01/02/2026", "--date-order"),
        ("z,1.234,", "1.234", "--decimal-mark"),
        ("z,1,2026-11-30 10:00", "2026-11-30 10:00", "--timezone"),
        ("1.23457E+17,1,", "1.23457E+17", "as text"),
        ("z,1,,234", "234", "quote any cell"),
    ],
)
def test_nothing_is_charged_when_a_late_row_is_ambiguous(site, importing, late, value, fix):
    tenant = site.tenant(postpaid=True)
    content = "event_id,units,time\n" + "".join(f"e{n},1,\n" for n in range(12_000)) + late

    result = importing(content, "--tenant", tenant.id, "--meter", "page")

    assert (result.exit_code, usage(site, tenant)) == (1, [])
    assert all(part in result.stderr for part in ("line 12002", value, fix))


def test_a_tenants_turns_and_events_are_charged_in_file_order(site, importing):
    tenants = [site.tenant("1"), site.tenant("1")]
    items = [
        event(tenants[n % 2], 1, f"e{n}") if n % 3 else turn(tenants[n % 2], "0.01", f"e{n}")
        for n in range(30)
    ]

    importing("\n".join(map(json.dumps, items)))

    for first, tenant in enumerate(tenants):
        ids = {row["id"]: row["event_id"] for row in usage(site, tenant)}
        ledger = site.api.all(f"/v1/tenants/{tenant.id}/ledger")[-2::-1]
        assert [ids[e["usage_id"]] for e in ledger] == [f"e{n}" for n in range(first, 30, 2)]


def test_a_file_of_many_batches_is_charged_until_the_wallet_is_empty(site, importing, tmp_path):
    tenant = site.tenant("55")
    content = "\n".join([PAGES, *(f"{tenant.id},e{n},page,1" for n in range(5_501))])

    result = importing(content)

    assert (totals(result)["Billed"], totals(result)["Charged"]) == ("5,500", "55.00")
    assert "line 5502: insufficient_balance" in result.stderr


def test_a_key_that_cannot_ingest_is_named_as_the_cause(site, importing):
    content = sheet(site.tenant(postpaid=True))

    assert "wrong or revoked" in importing(content, key="nonsense").stderr
    assert "ingest scope" in importing(content, key=site.new_key("read")).stderr
    assert "TURNLEDGER_API_KEY" in importing(content, key="").stderr
    assert "--url" in importing(content, url="127.0.0.1:1").stderr
    assert "--url" in importing(content, url=f"{site.url}/elsewhere").stderr
