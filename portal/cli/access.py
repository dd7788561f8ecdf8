"""Commands for keys, users and single sign-on."""

import sys

import click

from engine.errors import Invalid
from portal.cli import session
lazy from portal.accounts import users
lazy from portal.accounts.keys import id_of, live
lazy from portal.actions import account, keys, people, sso


@click.group()
def keys_group() -> None:
    """Manage API keys."""


@keys_group.command("create")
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
    with session.acting() as actor:
        click.echo(keys.create(actor, name, scopes, tenant_id and tenant_id.strip()))


@keys_group.command("list")
def list_keys() -> None:
    """List the live keys."""
    with session.acting() as actor, actor.within(None) as tx:
        for key in live(tx):
            click.echo(f"{key.id}  {','.join(key.scopes):18}  {key.name}")


@keys_group.command("revoke")
@click.argument("key")
def revoke_key(key: str) -> None:
    """Revoke KEY, given whole or by its id. It stops working within five seconds."""
    with session.acting() as actor:
        keys.revoke(actor, id_of(key.strip()))


@click.group()
def users_group() -> None:
    """Manage people."""


_password = click.option(
    "--password-stdin", is_flag=True, help="Read the password from standard input."
)


def _read_password(from_stdin: bool) -> str:
    if from_stdin:
        return sys.stdin.readline().rstrip("\r\n")
    return str(click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True))


@users_group.command("create")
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
    if (role in users.MEMBER_ROLES) != (tenant_id is not None):
        raise Invalid("an owner or viewer needs --tenant; support and operators take none")
    password_hash = users.hash_password(_read_password(password_stdin))
    with session.acting() as actor:
        tenant_id = tenant_id and tenant_id.strip()
        user, new = people.add_user(actor, email, password_hash, role, tenant_id)
    kept = "" if new else " The account existed, and keeps its password."
    click.echo(f"{user.email} is now {role}.{kept}")


@users_group.command("reset")
@click.option("--email", required=True)
@_password
def reset_user(email: str, password_stdin: bool) -> None:
    """Set a new password and remove two-step sign-in, for someone who is locked out."""
    password_hash = users.hash_password(_read_password(password_stdin))
    with session.acting() as actor:
        account.reset(actor, email, password_hash)


@click.group()
def sso_group() -> None:
    """Get staff back in when single sign-on fails them."""


@sso_group.command()
@click.option("--email", required=True)
def rescue(email: str) -> None:
    """Print a link that signs one member of staff in, without the provider."""
    with session.acting() as actor:
        token = sso.make_rescue_link(actor, email)
        click.echo("This works once, within a quarter of an hour:", err=True)
        click.echo(f"{actor.runtime.settings.base_url}/login/rescue/{token}")


@sso_group.command()
def optional() -> None:
    """Stop requiring single sign-on, so that staff can use passwords."""
    with session.acting() as actor:
        sso.make_optional(actor)
    click.echo("Staff can sign in with a password. `turnledger users reset` sets one.")


@sso_group.command()
@click.option("--email", required=True)
def unlink(email: str) -> None:
    """Forget who someone is at the provider, after their account there was made anew."""
    with session.acting() as actor:
        sso.unlink(actor, email)
    click.echo("Their next single sign-on goes by their verified email address.")


COMMANDS = [keys_group, users_group, sso_group]
