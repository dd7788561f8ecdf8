"""Single sign-on for staff: signing in, requiring it, and getting in without the provider."""

from collections.abc import Callable
from dataclasses import replace

from engine.core.database import Tx
from engine.errors import Conflict, NotFound
from portal.accounts import links, sessions, sso, throttle, users
from portal.accounts.models import SignInMethod, User
from portal.accounts.oidc import SsoRefused
from portal.accounts.sessions import Visitor
from portal.accounts.sso import Identity
from portal.actions.actor import Actor
from portal.actions.sign_in import admit


def _attempts(actor: Actor) -> dict[str, int]:
    return {f"single sign-ons from {actor.address}": 200}


def count_attempt(actor: Actor) -> None:
    """Each step calls the provider, for someone who is not signed in yet."""
    throttle.attempt(actor.runtime.portal, _attempts(actor))


def sign_in(actor: Actor, ask_provider: Callable[[], Identity]) -> Visitor:
    count_attempt(actor)
    try:
        identity = ask_provider()
        with actor.within(None) as tx:
            user = sso.user_of(tx, identity) or _link(tx, actor, identity)
            throttle.forgive(tx, _attempts(actor))
            return admit(tx, actor, user, SignInMethod.SSO)
    except SsoRefused as refusal:
        with actor.within(None) as tx:
            actor.record(tx, "sign-in failed", detail=f"Single sign-on: {refusal}")
        raise


def _link(tx: Tx, actor: Actor, identity: Identity) -> User:
    """The first time, a verified address finds the member of staff or their invitation."""
    if not (identity.email and identity.email_verified):
        raise SsoRefused("the provider did not send a verified email address for you")
    actor, user = replace(actor, name=identity.email), users.find(tx, identity.email)
    if user is None or not users.get(tx, user.id, lock=True).staff_role:
        if (invitation := links.use_staff_invitation(tx, identity.email)) is None:
            raise SsoRefused(
                "single sign-on is for staff, and your address is not among them; "
                "ask an operator for an invitation"
            )
        user = user or users.create(tx, identity.email, None)
        users.grant(tx, user, invitation.role or "", None)
        actor.record(tx, "invitation accepted", detail=f"As {invitation.role}")
    if not sso.link(tx, identity, user.id):
        raise SsoRefused(
            f"{user.email} is linked to another account at the provider; "
            "an operator can undo that with `turnledger sso unlink`"
        )
    actor.record(tx, "single sign-on linked", detail=identity.issuer)
    return user


def require(actor: Actor, visitor: Visitor) -> None:
    """Only someone for whom it has just worked can require it, so that nobody locks all out."""
    if visitor.method != SignInMethod.SSO:
        raise Conflict("sign in through single sign-on yourself before you require it")
    with actor.within(None) as tx:
        if sso.set_required(tx, True):
            actor.record(tx, "single sign-on required")


def make_optional(actor: Actor) -> None:
    with actor.within(None) as tx:
        if sso.set_required(tx, False):
            actor.record(tx, "single sign-on made optional")


def _member_of_staff(tx: Tx, email: str) -> User:
    if (user := users.find(tx, email)) is None or not user.staff_role:
        raise NotFound(f"{email} is not on the staff")
    return user


def unlink(actor: Actor, email: str) -> None:
    """The next sign-in goes by the verified address again."""
    with actor.within(None) as tx:
        user = _member_of_staff(tx, email)
        if sso.unlink(tx, user.id):
            sessions.end_all(tx, user.id)
            actor.record(tx, "single sign-on unlinked", detail=user.email)


def make_rescue_link(actor: Actor, email: str) -> str:
    """The token of a link that signs one member of staff in. Only the command line makes one."""
    with actor.within(None) as tx:
        user = _member_of_staff(tx, email)
        actor.record(tx, "rescue link made", detail=user.email)
        return links.create(tx, "rescue", email=user.email, created_by=actor.name)[0]


def with_rescue_link(actor: Actor, token: str) -> Visitor:
    with actor.within(None) as tx:
        user = _member_of_staff(tx, links.read(tx, "rescue", token, use=True).email or "")
        return admit(tx, actor, user, SignInMethod.RESCUE)
