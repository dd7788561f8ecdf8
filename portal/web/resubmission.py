"""Makes every form safe to send twice.

A page gives its forms a random `form_id`. The first request with that id and those values runs its
view. A repeat waits for the first and gets the same reply, cookie included, because after a double
click the browser shows only the second.

A reply may hold a new key or recovery codes. It is encrypted with a key made from the form, which
is not stored, and only the browser session that sent the form is given it, for two minutes.
"""

import base64
import hashlib
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from flask import Flask, Response, flash, g, request, session
from flask.sessions import session_json_serializer
from sqlalchemy import delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from engine.core import waiting
from engine.errors import Conflict, Unavailable
from portal.context import runtime
from portal.web.access import across_tenants, go
from portal.web.models import SentForm

# Longer than a session, so no page that is still open can repeat its form.
_REMEMBERED = timedelta(days=1)
# A refusal changed nothing. It is kept through a double click, and then may be tried again.
_REFUSAL_REMEMBERED = timedelta(seconds=5)
_REPLAY_SECONDS = 120
_WAIT_SECONDS = 30
_POLL_SECONDS = 0.05
_SIGNED_IN = "_user_id"


class _Reply(msgspec.Struct):
    status: int
    location: str | None
    body: bytes
    session: str
    # The browser's session before and after, which differ when the form signs someone in.
    senders: list[str | None]


@dataclass(frozen=True, slots=True)
class _Submission:
    digest: bytes
    cipher: Fernet
    sender: str | None


def install(app: Flask) -> None:
    """Call this after the CSRF check is installed, so that a forged form is refused first."""
    app.before_request(_answer_a_repeat)
    app.after_request(_remember_the_reply)


def _identify() -> _Submission:
    contents: list[Any] = [request.path, sorted(request.form.items(multi=True))]
    for upload in request.files.values():
        contents.append(hashlib.sha256(upload.read()).digest())
        upload.seek(0)
    secret = runtime().secret_for("sent forms").encode()
    keys = hmac.digest(secret, msgspec.json.encode(contents), "sha512")
    cipher = Fernet(base64.urlsafe_b64encode(keys[32:]))
    return _Submission(keys[:32], cipher, session.get(_SIGNED_IN))


def _answer_a_repeat() -> Response | None:
    if request.method != "POST" or request.blueprint in (None, "api", "stripe"):
        return None
    g.csrf_secret = session.get("csrf_token")
    if not request.form.get("form_id"):
        return None
    submission, deadline = _identify(), time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        if _claim(submission):
            g.submission = submission
            return None
        with across_tenants(read_only=True) as tx:
            sealed = tx.scalar(select(SentForm.reply).where(SentForm.digest == submission.digest))
        if sealed is not None:
            return _replay(submission, sealed)
        with waiting.aside():
            time.sleep(_POLL_SECONDS)
    raise Conflict(
        "this form was already sent, and its outcome is not known yet; "
        "open its page again to see whether it took effect"
    )


def _claim(submission: _Submission) -> bool:
    fresh = {"reply": None, "expires_at": func.now() + _REMEMBERED}
    claim = (
        insert(SentForm)
        .values(digest=submission.digest, **fresh)
        .on_conflict_do_update(
            index_elements=[SentForm.digest], set_=fresh, where=SentForm.expires_at < func.now()
        )
    )
    with across_tenants() as tx:
        return tx.scalar(claim.returning(SentForm.digest)) is not None


def _replay(submission: _Submission, sealed: bytes) -> Response:
    try:
        opened = submission.cipher.decrypt(sealed, ttl=_REPLAY_SECONDS)
    except InvalidToken:
        return _already_sent()
    reply = msgspec.msgpack.decode(opened, type=_Reply)
    if submission.sender not in reply.senders:
        return _already_sent()
    session.clear()
    session.update(session_json_serializer.loads(reply.session))
    return Response(
        reply.body, reply.status, {"Location": reply.location} if reply.location else {}
    )


def _already_sent() -> Response:
    flash("That form had already been sent, so nothing was done again.")
    # A reload is referred by the page that had the form.
    back = urlsplit(request.referrer or "")
    ours = back.netloc == request.host and not back.path.startswith("//")
    return go(back.path if ours and back.path else "/")


def _remember_the_reply(response: Response) -> Response:
    # Signing in or out empties the session. Forms that are open in other tabs must still work.
    if g.get("csrf_secret"):
        session.setdefault("csrf_token", g.csrf_secret)
    submission: _Submission | None = g.pop("submission", None)
    if submission is None:
        return response
    reply = _Reply(
        response.status_code,
        response.headers.get("Location"),
        response.get_data(),
        session_json_serializer.dumps(dict(session)),
        [submission.sender, session.get(_SIGNED_IN)],
    )
    # A stranger's forms use up a link or are throttled, so they need not fill the table for long.
    kept = _REMEMBERED if "visitor" in g else timedelta(seconds=_REPLAY_SECONDS)
    if response.status_code not in (200, 303):
        kept = _REFUSAL_REMEMBERED
    expired = select(SentForm.digest).where(SentForm.expires_at < func.now()).limit(100)
    # The visitor must get this reply even if it cannot be kept. The claim still stops a repeat.
    with suppress(Unavailable), across_tenants() as tx:
        tx.execute(
            update(SentForm)
            .where(SentForm.digest == submission.digest)
            .values(
                reply=submission.cipher.encrypt(msgspec.msgpack.encode(reply)),
                expires_at=func.now() + kept,
            )
        )
        tx.execute(
            delete(SentForm).where(SentForm.digest.in_(expired.with_for_update(skip_locked=True)))
        )
    return response
