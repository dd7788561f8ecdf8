"""Commands for keys and users."""

import sys

import click

from engine.errors import Invalid, NotFound
from portal.cli import session


@click.group()
def keys() -> None:
    """Manage API keys."""


@keys.command("create")
@click.option("--name", required=True)
@click.option(
    "--scope",
    "scopes",
    type=click.Choice(["ingest", "read", "manage"], case_sensitive=False),
    multiple=True,
    required=True,
    help="Repeat for several.",
)
@click.option("--tenant", "tenant_id", help="Tie the key to one tenant.")
def create_key(name: str, scopes: tuple[str, ...], tenant_id: str | None) -> None:
    """Print a new key, once."""
    from engine.tenants import tenants
    from portal.accounts import audit_log, keys

    with session.connected() as runtime, runtime.portal.transaction(staff=True) as tx:
        tenant = tenants.get(tx, tenant_id.strip()) if tenant_id is not None else None
        secret = keys.create(tx, name, scopes, tenant)
        detail = f"{keys.id_of(secret)} {' '.join(scopes)}"
        audit_log.record(tx, session.ACTOR, "key created", tenant.key if tenant else None, detail)
    click.echo(secret)


@keys.command("list")
def list_keys() -> None:
    """List the live keys."""
    from portal.accounts.keys import StoredKey

    with session.connected() as runtime, runtime.portal.transaction(staff=True) as tx:
        for key in tx.plain.select(StoredKey, "WHERE revoked_at IS NULL ORDER BY created_at"):
            click.echo(f"{key.id}  {','.join(key.scopes):18}  {key.name}")


@keys.command("revoke")
@click.argument("key")
def revoke_key(key: str) -> None:
    """Revoke KEY, given whole or by its id. It stops working within five seconds."""
    from portal.accounts import audit_log, keys

    with session.connected() as runtime, runtime.portal.transaction(staff=True) as tx:
        keys.revoke(tx, key_id := keys.id_of(key.strip()))
        audit_log.record(tx, session.ACTOR, "key revoked", None, key_id)


@click.group()
def users() -> None:
    """Manage people."""


_password = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


def _read_password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


@users.command("create")
@click.option("--email", required=True)
@click.option(
    "--role",
    type=click.Choice(["owner", "viewer", "support", "operator"], case_sensitive=False),
    required=True,
)
@click.option("--tenant", "tenant_id", help="For an owner or viewer.")
@_password
def create_user(email: str, role: str, tenant_id: str | None, password_stdin: bool) -> None:
    """Create a user, or give an existing one a role in another tenant."""
    from engine.tenants import tenants
    from portal.accounts import audit_log, users

    if (role in users.MEMBER_ROLES) != (tenant_id is not None):
        raise Invalid("an owner or viewer needs --tenant; support and operators take none")
    email, password_hash = (
        tenants.clean_email(email),
        users.hash_password(_read_password(password_stdin)),
    )
    with session.connected() as runtime, runtime.portal.transaction(staff=True) as tx:
        tenant = tenants.get(tx, tenant_id.strip()).key if tenant_id is not None else None
        existing = users.find(tx, email)
        users.grant(tx, existing or users.create(tx, email, password_hash), role, tenant)
        audit_log.record(tx, session.ACTOR, "role given", tenant, f"{email} {role}")
    kept = " The account existed, and keeps its password." if existing else ""
    click.echo(f"{email} is now {role}.{kept}")


@users.command("reset")
@click.option("--email", required=True)
@_password
def reset_user(email: str, password_stdin: bool) -> None:
    """Set a new password and remove two-step sign-in, for someone who is locked out."""
    from portal.accounts import audit_log, two_factor, users

    password_hash = users.hash_password(_read_password(password_stdin))
    with session.connected() as runtime, runtime.portal.transaction(staff=True) as tx:
        if (user := users.find(tx, email)) is None:
            raise NotFound(f"{email} has no account")
        users.set_password(tx, user, password_hash)
        two_factor.remove(tx, user.id)
        audit_log.record(tx, session.ACTOR, "account reset", None, user.email)


COMMANDS = [keys, users]
