"""Commands that the schema owner runs."""

import os
from pathlib import Path

import click

from portal.cli import session
from portal.cli.secret_key import encrypt_secrets
lazy from engine.admin import migrating, roles, schema
lazy from engine.admin.backup import backup, restore
lazy from engine.admin.citus import distribute
lazy from engine.admin.owner import as_owner
lazy from engine.core.roles import ROLES
lazy from engine.money import parse_amount, parse_decimal
lazy from portal.local.cluster import Cluster
lazy from portal.settings import Settings, url_variable

_MODES = click.Choice(["sandbox", "stripe-test", "stripe-live"], case_sensitive=False)
DEFAULT_TERMS = {"markup": "1.25", "minimum_charge": "0.001", "currency": "USD"}


def initialise(
    settings: Settings,
    cluster: Cluster | None,
    payments: str,
    markup: str,
    minimum_charge: str,
    currency: str,
) -> dict[str, str]:
    """Returns the roles' passwords."""
    passwords = cluster.passwords() if cluster else roles.new_passwords()
    migrating.initialise(
        settings.url("owner"),
        passwords,
        payments=payments,
        markup=parse_decimal(markup.strip(), "--markup", 6),
        minimum=parse_amount(minimum_charge.strip(), "--minimum-charge"),
        currency=currency,
    )
    encrypt_secrets(settings, cluster)
    return passwords


def _print_urls(settings: Settings, passwords: dict[str, str]) -> None:
    click.echo("Give these to `serve`. They are shown only now.", err=True)
    for role in ROLES:
        url = roles.role_url(settings.url("owner"), role, passwords[role])
        click.echo(f"{url_variable(role)}='{url}'" if "&" in url else f"{url_variable(role)}={url}")


@click.command()
@click.option("--payments", type=_MODES, required=True, help="Never changes afterwards.")
@click.option(
    "--markup", default=DEFAULT_TERMS["markup"], show_default=True, help="charge = cost × markup"
)
@click.option("--minimum-charge", default=DEFAULT_TERMS["minimum_charge"], show_default=True)
@click.option("--currency", default=DEFAULT_TERMS["currency"], show_default=True)
def init(payments: str, markup: str, minimum_charge: str, currency: str) -> None:
    """Create the schema and roles, pin these values, and load the price book."""
    with session.database(create=True) as (settings, cluster):
        passwords = initialise(settings, cluster, payments, markup, minimum_charge, currency)
        click.echo(f"Initialised for {payments} payments, with a markup of {markup}.", err=True)
        if currency.strip().upper() != "USD":
            click.echo(
                "Catalogue prices are in USD: run `turnledger prices exchange-rate RATE`.", err=True
            )
        if cluster is None:
            _print_urls(settings, passwords)


@click.command()
def migrate() -> None:
    """Bring the schema up to date. Several nodes may run this at once."""
    with session.database() as (settings, cluster):
        with as_owner(settings.url("owner")) as tx:
            before, after = migrating.upgrade(tx)
        if before != after:
            with as_owner(settings.url("owner")) as tx:
                migrating.add_new_prices(tx)
        encrypt_secrets(settings, cluster)
    click.echo(
        "The schema is up to date." if before == after else f"Migrated from {before} to {after}."
    )


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup_command(file: Path) -> None:
    """Copy the whole database into FILE, from one snapshot."""
    # Compressing takes a whole core, which requests on this machine need more.
    os.nice(10)
    with session.database() as (settings, _), session.progress("Bytes copied") as advance:
        backup(settings.url("owner"), file, advance)
    click.echo(
        f"Wrote {file}. It holds customers' data; keep it private. The secret key is not in it."
    )


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def restore_command(file: Path) -> None:
    """Load a backup into an empty database."""
    with session.database(create=True) as (settings, cluster):
        passwords = cluster.passwords() if cluster else roles.new_passwords()
        with session.progress("Bytes loaded") as advance:
            restore(settings.url("owner"), passwords, file, advance)
        encrypt_secrets(settings, cluster)
        click.echo("Restored. Now run `turnledger verify` and `turnledger reconcile`.", err=True)
        if cluster is None:
            _print_urls(settings, passwords)


@click.command()
def distribute_command() -> None:
    """Shard tenant data across a Citus cluster, by tenant."""
    with session.owning() as tx:
        schema.check_current(tx)
        done = distribute(tx)
    click.echo("Distributed. Restart `serve`." if done else "Already distributed.")


@click.command("db-url")
@click.option("--role", type=click.Choice(["portal", "ingest", "payments", "owner"]), required=True)
def db_url(role: str) -> None:
    """Print a role's URL. The private cluster then runs until `db-stop` or the end of `serve`."""
    with session.database() as (settings, cluster):
        click.echo(settings.url(role))
        if cluster is not None:
            cluster.keep_running(True)


@click.command("db-stop")
def db_stop() -> None:
    """Stop the private cluster, unless another command is using it."""
    with session.database() as (_, cluster):
        if cluster is not None:
            cluster.keep_running(False)


COMMANDS = [init, migrate, backup_command, restore_command, distribute_command, db_url, db_stop]
