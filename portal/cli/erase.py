"""The command that forgets a customer or an end user."""

from contextlib import closing

import click

from portal.cli import session
lazy from engine.admin import schema
lazy from engine.core.database import Database
lazy from engine.tenants import tenants
lazy from portal.erasure import steps


@click.command()
@click.option("--tenant", "tenant_id", required=True)
@click.option("--user", help="One end user. Without it, everyone at the tenant is erased.")
@click.option("--apply", is_flag=True, help="Without it, only show what would be erased.")
def erase(tenant_id: str, user: str | None, apply: bool) -> None:
    """Replace names, emails, end users and tags with pseudonyms. It cannot be undone."""
    with session.database() as (settings, _), closing(Database(settings.url("owner"), 1)) as owner:
        with owner.transaction(read_only=True) as tx:
            schema.check_current(tx)
            tenant = tenants.get(tx, tenant_id.strip())
            found = steps.scope(tx, tenant, user)
        click.echo(
            f"{'This end user' if user else tenant.id} has usage rows: {found.usage_rows:,}; "
            f"holds: {found.holds:,}; budgets: {found.budgets:,}."
        )
        if user and not (found.usage_rows or found.holds or found.budgets):
            click.echo("Either they are erased already, or their id is spelt another way.")
        for email in found.people.emails:
            kept = email in found.people.elsewhere
            click.echo(f"  {email}" + (", whose account stays for another tenant" if kept else ""))
        if user is None:
            click.echo("Its name, email, people, end users, tags and saved card are all covered.")
        if not apply:
            click.echo("Nothing has changed. Add --apply to erase them; that cannot be undone.")
            return
        with session.progress("Rows looked at") as advance:
            pseudonym = steps.erase(owner, session.ACTOR, tenant, user, found.people, advance)
    click.echo(
        f"Erased, and now called {pseudonym}. The tenant's id, event ids, earlier backups and "
        "Stripe's own records remain."
    )


COMMANDS = [erase]
