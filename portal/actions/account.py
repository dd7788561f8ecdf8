"""A person's own password and two-step sign-in. Every change asks for the present password."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.core.database import Tx
from engine.errors import Invalid, NotFound
from portal.accounts import throttle, two_factor, users
from portal.accounts.models import SignInMethod, User
from portal.accounts.sessions import Visitor
from portal.actions.actor import Actor
from portal.actions.sign_in import start_session


@contextmanager
def _confirmed(actor: Actor, user: User, password: str, action: str) -> Iterator[Tx]:
    limits = {f"confirmations of {user.id}": 8}
    throttle.attempt(actor.runtime.portal, limits)
    if not users.password_matches(user, password):
        raise Invalid("that is not your current password", "current")
    with actor.within(None) as tx:
        throttle.forgive(tx, limits)
    with actor.within(None) as tx:
        yield tx
        actor.record(tx, action)


def change_password(
    actor: Actor, user: User, current: str, new: str, method: SignInMethod
) -> Visitor:
    """All the person's sessions end. Returns the one that replaces this browser's."""
    with _confirmed(actor, user, current, "password changed") as tx:
        users.set_password(tx, user, users.hash_password(new))
        return start_session(tx, user, method)


def enable_two_step(actor: Actor, user: User, current: str, token: str, code: str) -> list[str]:
    with _confirmed(actor, user, current, "two-step sign-in turned on") as tx:
        return two_factor.enrol(tx, actor.runtime.vault, user.id, token, code)


def renew_recovery_codes(actor: Actor, user: User, current: str) -> list[str]:
    with _confirmed(actor, user, current, "recovery codes renewed") as tx:
        return two_factor.renew_recovery_codes(tx, user.id)


def disable_two_step(actor: Actor, user: User, current: str) -> None:
    with _confirmed(actor, user, current, "two-step sign-in turned off") as tx:
        two_factor.remove(tx, user.id)


def reset(actor: Actor, email: str, password_hash: str) -> None:
    """For someone who is locked out. Only the command line does this, so it asks for nothing."""
    with actor.within(None) as tx:
        if (user := users.find(tx, email)) is None:
            raise NotFound(f"{email} has no account")
        users.set_password(tx, user, password_hash)
        two_factor.remove(tx, user.id)
        actor.record(tx, "account reset", detail=user.email)
