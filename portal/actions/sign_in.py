"""Signing in: by password, code, reset link or portal link. Each way returns the new session."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.errors import NotFound, Problem
from engine.tenants import tenants
from portal.accounts import branding, links, sessions, sso, throttle, two_factor, users
from portal.accounts.models import SignInMethod, User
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


_HOW = {SignInMethod.SSO: "By single sign-on", SignInMethod.RESCUE: "By a rescue link"}


def start_session(
    tx: Tx, user: User, method: SignInMethod, *, awaits_code: bool = False
) -> Visitor:
    if method == SignInMethod.PASSWORD and user.staff_role:
        check_staff_may_use_passwords(tx)
    return sessions.start(tx, user_id=user.id, method=method, awaits_code=awaits_code)


def check_staff_may_use_passwords(tx: Tx) -> None:
    if sso.required(tx):
        raise WrongCredentials("staff must use single sign-on here, not a password")


def admit(
    tx: Tx, actor: Actor, user: User, method: SignInMethod = SignInMethod.PASSWORD
) -> Visitor:
    """The first step is settled. Someone with two-step sign-in still owes a code."""
    if user.totp_secret is None:
        replace(actor, name=user.email).record(tx, "signed in", detail=_HOW.get(method, ""))
    return start_session(tx, user, method, awaits_code=user.totp_secret is not None)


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
            return admit(tx, actor, present)
        # What was typed for an unknown address may well be a password.
        replace(actor, name=user.email if user else "unknown address").record(tx, "sign-in failed")
    raise WrongCredentials("that email and password do not match")


def with_code(actor: Actor, user_id: int, method: SignInMethod, code: str) -> Visitor:
    limits = {f"codes of {user_id}": 6}
    throttle.attempt(actor.runtime.portal, limits)
    with actor.within(None) as tx:
        if two_factor.accept(tx, actor.runtime.vault, user_id, code):
            throttle.forgive(tx, limits)
            how = f"{_HOW[method]}, with a code" if method in _HOW else "With a code"
            actor.record(tx, "signed in", detail=how)
            return start_session(tx, users.get(tx, user_id), method)
        actor.record(tx, "sign-in failed", detail="Wrong code")
    raise WrongCredentials("that code is wrong, or has been used", "code")


def as_new_user(actor: Actor, user: User) -> Visitor:
    with actor.within(None) as tx:
        return admit(tx, actor, user)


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
        if (user := users.find(tx, email)) and user.staff_role and sso.required(tx):
            body = "Staff use single sign-on here, so there is no password to reset.\n"
            outbox.queue(tx, "email", email, f"Signing in to {branding.load(tx).name}", body)
        elif user:
            token, _ = links.create(tx, "reset", email=email)
            body = (
                f"Choose a new password here, within an hour:\n\n{url_of(token)}"
                "\n\nIf you did not ask for this, nothing has changed.\n"
            )
            subject = f"Reset your {branding.load(tx).name} password"
            outbox.queue_link(tx, actor.runtime.vault, email, subject, body)


def with_reset_link(actor: Actor, token: str, password: str) -> Visitor:
    with actor.within(None) as tx:
        user = users.find(tx, links.read(tx, "reset", token, use=True).email or "")
        if user is None:
            raise NotFound("this account no longer exists")
        users.set_password(tx, user, users.hash_password(password))
        # Guesses at the old password say nothing about the new one.
        throttle.clear(tx, [s for s in _guesses(actor, user.email) if s.endswith(user.email)])
        replace(actor, name=user.email).record(tx, "password reset")
        return admit(tx, actor, user)


def sign_out(actor: Actor, session_token: str) -> None:
    with actor.within(None) as tx:
        sessions.end(tx, session_token)
