"""Commands that work on the books."""

import sys

import click

from engine.errors import Invalid
from portal.cli import session
lazy from engine.audit import verify
lazy from engine.audit.reconcile import STEPS, reconcile
lazy from engine.core.periods import month_of, parse_month, utcnow
lazy from engine.invoicing import closing
lazy from engine.reporting import digest
lazy from engine.tenants import tenants

_tenant = click.option("--tenant", "tenant_id", help="Only this tenant.")


@click.command()
@_tenant
@click.option("--entry", type=click.IntRange(0), help="With --digest: the statement's last entry.")
@click.option("--digest", "expected", help="Also check the digest on a customer's statement.")
def verify_command(tenant_id: str | None, entry: int | None, expected: str | None) -> None:
    """Audit the books. Exit 1 names the first bad row of each tenant."""
    if (entry is None) != (expected is None) or (expected and not tenant_id):
        raise Invalid("to check a statement, give --tenant, --entry and --digest together")
    with session.connected() as runtime:
        faults = 0
        with runtime.payments.transaction(read_only=True) as tx:
            tenant = tenants.get(tx, tenant_id.strip()) if tenant_id else None
            if tenant and expected and entry is not None:
                found = digest.up_to(tx, tenant.key, entry, trust_seals=False).hex()
                if found != "".join(expected.lower().split()):
                    click.echo(
                        f"{tenant.id}: the ledger up to entry {entry} has the digest {found}"
                    )
                    faults += 1
        total = None if tenant else verify.size(runtime.payments)
        with session.progress("Rows checked", total) as advance:
            for fault in verify.verify(runtime.payments, tenant, advance):
                click.echo(str(fault))
                faults += 1
    if faults:
        sys.exit(1)
    click.echo("The books are sound.")


@click.command()
@click.option("--period", required=True, help="A month, such as 2026-11.")
@_tenant
def close(period: str, tenant_id: str | None) -> None:
    """Close a month for postpaid tenants. The worker sends the invoices to Stripe."""
    month, now = parse_month(period, "--period"), utcnow()
    closed = failed = 0
    with session.connected() as runtime:
        with runtime.payments.transaction(read_only=True) as tx:
            only = tenant_id and [tenants.get(tx, tenant_id.strip())]
            chosen = only or [tenant for tenant, _ in closing.billable(tx)]
        if not chosen and month >= month_of(now.date()):
            raise Invalid(f"{month:%Y-%m} has not ended")
        with session.progress("Tenants", len(chosen)) as advance:
            for done in closing.close_each(runtime.payments, [(t, month) for t in chosen], now):
                tenant = done.tenant
                if done.error:
                    click.echo(f"{tenant.id}: {done.error}", err=True)
                    failed += 1
                for invoice in done.invoices:
                    due = runtime.deployment.currency.say(invoice.amount_due)
                    click.echo(f"{tenant.id}: {invoice.id}, {due} due")
                closed += bool(done.invoices)
                advance(1)
    click.echo(f"{closed} closed, {len(chosen) - closed - failed} unchanged, {failed} failed.")
    sys.exit(1 if failed else 0)


@click.command()
def reconcile_command() -> None:
    """Compare rollups, invoices, wallets and Stripe with the books. Exit 0 means that all agree."""
    with session.connected() as runtime:
        with session.progress("Comparisons made", STEPS) as advance:
            report = reconcile(runtime.stripe_account, utcnow(), advance)
        held = runtime.deployment.currency.say(report.unreported_amount)
    for drift in report.drifts:
        click.echo(str(drift))
    share = report.late_events / (report.postpaid_events or 1)
    click.echo(
        f"Late events: {report.late_events:,} of {report.postpaid_events:,} postpaid ({share:.2%})."
    )
    click.echo(f"Holds never reported: {report.unreported_holds:,}, for up to {held}.")
    if report.rebuilt:
        click.echo("The rollups that drifted have been rebuilt.")
    if report.unchecked:
        click.echo(f"Stripe was not compared: {report.unchecked}")
    if report.drifts or not report.unchecked:
        click.echo(f"Drifts: {len(report.drifts)}." if report.drifts else "No drift.")
    sys.exit(1 if report.drifts or report.unchecked else 0)


COMMANDS = [verify_command, close, reconcile_command]
