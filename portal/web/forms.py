"""What a form's fields show: saved values, what was typed, and what was wrong with it.

`templates/ui.html` draws the fields, and `resubmission` makes a form safe to send twice.
"""

import re
import secrets
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from flask import Flask, g, request
from werkzeug.datastructures import MultiDict

from engine.errors import Conflict

# An editing form sends, beside each field, the value that the page showed in it.
_SHOWN = "was."


def changed(**saved: str | None) -> dict[str, str]:
    """The fields of a `ui.form(..., edits=true)` that the visitor changed, with what they typed.

    `saved` is each field's present value, spelt as the page shows it. A field that the visitor
    left alone is not returned, so an old page cannot revert what someone else has saved since.
    Raises `Conflict` if both changed the same field. Call this before any other check.
    """
    changes = {}
    for name, value in saved.items():
        now, typed = (value or "").strip(), request.form.get(name, "").strip()
        shown = request.form.get(_SHOWN + name, now).strip()
        if typed in (shown, now):
            continue
        if shown != now:
            what = f"changed to “{now}”" if now else "cleared"
            raise Conflict(
                f"{name} was {what} after you opened this page; save again to replace that", name
            )
        changes[name] = typed
    return changes


@dataclass(frozen=True, slots=True)
class Control:
    """`shown` is the saved value, which an editing form sends back; otherwise it is None."""

    value: str
    shown: str | None
    error: str | None


def _begin(action: str | None, edits: bool = False) -> str:
    """Start a form; one without an action filters the page. Returns the page's `form_id`."""
    sent = action is not None and unquote(urlsplit(action).path) == request.path
    g.form_edits = edits
    g.form_values = (
        request.args
        if action is None
        else request.form
        if sent and "problem" in g
        else MultiDict[str, str]()
    )
    form_id: str = g.setdefault("form_id", secrets.token_urlsafe(16))
    return form_id


def _control(name: str, label: str, saved: object, known_as: str | None = None) -> Control:
    """`known_as` is the engine's name for the field, if that is another."""
    sent: MultiDict[str, str] = g.get("form_values") or MultiDict()
    value = "" if saved is None or saved is False else str(saved)
    shown = value if g.get("form_edits") else None
    if name in sent and sent[name] != sent.get(_SHOWN + name):
        value = sent[name]
    error = None
    blamed = g.problem.field if "problem" in g and sent and "problem_shown" not in g else None
    if blamed and blamed.rpartition(".")[2] in (name, known_as):
        g.problem_shown = True
        error = _with_label(g.problem.detail, blamed, label)
    return Control(value, shown, error)


def _with_label(detail: str, field: str, label: str) -> str:
    """The engine's messages begin with a field's name, which people have never seen."""
    names = "|".join(re.escape(name).replace("_", "[_ ]") for name in (field, field.split(".")[-1]))
    return re.sub(rf"^(the )?({names})(?= )", lambda _: f"“{label}”", detail, count=1)


def _ticked(name: str, value: str, saved: bool) -> bool:
    sent: MultiDict[str, str] | None = g.get("form_values")
    return value in sent.getlist(name) if sent else saved


def _new_id(stem: str) -> str:
    """`stem`, numbered if the page has used it before."""
    used: dict[str, int] = g.setdefault("element_ids", {})
    used[stem] = used.get(stem, 0) + 1
    return stem if used[stem] == 1 else f"{stem}-{used[stem]}"


def install(app: Flask) -> None:
    app.jinja_env.globals.update(
        begin_form=_begin, control=_control, ticked=_ticked, new_id=_new_id
    )
