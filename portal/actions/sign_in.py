"""Signing in: by password, code, reset link or portal link. Each way returns the new session."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.errors import NotFound, Problem
from engine.tenants import tenants
from portal.accounts import branding, links, sessions, throttle, two_factor, users
from portal.accounts.models import User
from portal.accounts.sessions import Visitor
from portal.actions.actor import Actor
from portal.notifications import outbox


class WrongCredentials(Problem):
    code = "unauthorized"


def _guesses(actor: Actor, email: str) -> dict[str, int]:
    return {
        f"login {actor.address} {email}": 8,
        f"logins from {actor.address}": 100,
        f"logins as {email}": 50,
    }


def _admit(tx: Tx, actor: Actor, user: User) -> Visitor:
    """The password is settled. Someone with two-step sign-in still owes a code."""
    if user.totp_secret is None:
        replace(actor, name=user.email).record(tx, "signed in")
    return sessions.start(tx, user_id=user.id, awaits_code=user.totp_secret is not None)


def with_password(actor: Actor, email: str, password: str) -> Visitor:
    email = email.strip().lower()[:255]
    throttle.attempt(actor.runtime.portal, _guesses(actor, email))
    with actor.within(None) as tx:
        user = users.find(tx, email)
    matches = users.password_matches(user, password)
    with actor.within(None) as tx:
        # The password may have been changed while it was being checked.
        present = users.get(tx, user.id, lock=True) if user and matches else None
        if user and present and present.password_hash == user.password_hash:
            throttle.forgive(tx, _guesses(actor, email))
            return _admit(tx, actor, present)
        # What was typed for an unknown address may well be a password.
        replace(actor, name=user.email if user else "unknown address").record(tx, "sign-in failed")
    raise WrongCredentials("that email and password do not match")


def with_code(actor: Actor, user_id: int, code: str) -> Visitor:
    limits = {f"codes of {user_id}": 6}
    throttle.attempt(actor.runtime.portal, limits)
    with actor.within(None) as tx:
        if two_factor.accept(tx, user_id, code):
            throttle.forgive(tx, limits)
            actor.record(tx, "signed in", detail="With a code")
            return sessions.start(tx, user_id=user_id)
        actor.record(tx, "sign-in failed", detail="Wrong code")
    raise WrongCredentials("that code is wrong, or has been used", "code")


def as_new_user(actor: Actor, user: User) -> Visitor:
    with actor.within(None) as tx:
        return _admit(tx, actor, user)


def with_portal_link(actor: Actor, token: str) -> tuple[Visitor, Tenant]:
    with actor.within(None) as tx:
        link = links.read(tx, "portal", token, use=True)
        tenant = tenants.by_key(tx, link.tenant_key or 0)
        visitor = sessions.start(tx, tenant=tenant.key, role=link.role)
        replace(actor, name=visitor.actor).record(tx, "signed in", tenant, f"As {link.role}")
    return visitor, tenant


def send_reset_link(actor: Actor, email: str, url_of: Callable[[str], str]) -> None:
    email = tenants.clean_email(email)
    limits = {f"resets from {actor.address}": 20, f"reset {email}": 3}
    throttle.attempt(actor.runtime.portal, limits)
    with actor.within(None) as tx:
        if users.find(tx, email):
            token, _ = links.create(tx, "reset", email=email)
            body = (
                f"Choose a new password here, within an hour:\n\n{url_of(token)}"
                "\n\nIf you did not ask for this, nothing has changed.\n"
            )
            outbox.queue(tx, "email", email, f"Reset your {branding.load(tx).name} password", body)


def with_reset_link(actor: Actor, token: str, password: str) -> Visitor:
    with actor.within(None) as tx:
        user = users.find(tx, links.read(tx, "reset", token, use=True).email or "")
        if user is None:
            raise NotFound("this account no longer exists")
        users.set_password(tx, user, users.hash_password(password))
        # Guesses at the old password say nothing about the new one.
        throttle.clear(tx, [s for s in _guesses(actor, user.email) if s.endswith(user.email)])
        replace(actor, name=user.email).record(tx, "password reset")
        return _admit(tx, actor, user)


def sign_out(actor: Actor, session_token: str) -> None:
    with actor.within(None) as tx:
        sessions.end(tx, session_token)
