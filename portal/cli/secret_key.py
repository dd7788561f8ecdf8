"""Commands for the key that the stored secrets are encrypted under."""

from functools import partial

import click

from engine.errors import Misconfigured
from portal.cli import session
lazy from engine.admin import schema
lazy from engine.admin.owner import as_owner
lazy from portal.accounts.tokens import new_secret
lazy from portal.accounts.vault import Vault
lazy from portal.actions import secret_key
lazy from portal.local.cluster import Cluster
lazy from portal.settings import Settings


def _make_key(vault: Vault, cluster: Cluster | None) -> str:
    """The key is out of this process before anything is encrypted under it."""
    key = new_secret()
    if cluster is None:
        # This may be a container whose files go when it ends.
        click.echo(f"TURNLEDGER_SECRET_KEY={key}")
        click.echo("That is the key to the stored secrets. Every `serve` needs it.", err=True)
    try:
        vault.keep(key)
    except OSError:
        if cluster is not None:
            raise
    else:
        click.echo(f"The key is in {vault.file}. Keep a copy, apart from the backups.", err=True)
    return key


def encrypt_secrets(settings: Settings, cluster: Cluster | None) -> None:
    """The last step of `init`, `migrate` and `restore`. A lost key must not stop the last two."""
    vault = Vault(settings)
    try:
        with as_owner(settings.url("owner")) as tx:
            secret_key.encrypt_all(tx, vault, partial(_make_key, vault, cluster))
    except Misconfigured as problem:
        click.echo(f"`serve` will not start here yet: {problem}.", err=True)


@click.group()
def secrets() -> None:
    """Manage the key that stored secrets are encrypted under."""


@secrets.command("new-key")
def new_key() -> None:
    """Print a random key. Nothing changes."""
    click.echo(new_secret())


@secrets.command()
def rotate() -> None:
    """Encrypt every secret under the first key in TURNLEDGER_SECRET_KEY, while the service runs.

    A private cluster without that setting gets a new key.
    """
    with session.database() as (settings, cluster), as_owner(settings.url("owner")) as tx:
        schema.check_current(tx)
        vault = Vault(settings)
        # Other nodes would not have a key that was made here.
        new = vault.chosen() or (cluster and _make_key(vault, cluster))
        moved = secret_key.rotate(tx, session.ACTOR, vault, new) if new else 0
    click.echo(
        f"Secrets now under the new key: {moved:,}. Only earlier backups need the old one."
        if moved
        else "Nothing changed. To change the key, put a new one first, "
        "as TURNLEDGER_SECRET_KEY=NEW,OLD on every node, restart them, and run this again."
    )


@secrets.command()
@click.option("--apply", is_flag=True, help="Without it, only show what would be lost.")
def reset(apply: bool) -> None:
    """Give up the stored secrets, when their key is lost. The books are not touched."""
    with session.database() as (settings, cluster), as_owner(settings.url("owner")) as tx:
        schema.check_current(tx)
        lost, vault = secret_key.losses(tx), Vault(settings)
        if apply:
            key = vault.chosen() or _make_key(vault, cluster)
            secret_key.reset(tx, session.ACTOR, key)
    report = [
        "Everyone is signed out.",
        f"Unsent invitations and reset links that are cancelled: {lost.unsent_links:,}.",
        *(
            f"{email} needs a recovery code, or `turnledger users reset`."
            for email in lost.two_step
        ),
        *(f"The webhook endpoint {label} is removed; add it again." for label in lost.endpoints),
        "Done. Restart `serve`." if apply else "Nothing has changed yet. Add --apply to do this.",
    ]
    click.echo("\n".join(report), err=True)


COMMANDS = [secrets]
