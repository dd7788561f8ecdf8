"""Who may see a page. One helper loads and authorises; outsiders get the same 404 as a typo."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from flask import Response, abort, current_app, flash, g, make_response, redirect, request, url_for
from flask.typing import ResponseReturnValue
from flask_login import LoginManager, current_user

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.paging import Window
from engine.errors import Invalid, NotFound, Problem
from engine.tenants import tenants
from portal.accounts import sessions
from portal.accounts.sessions import Visitor
from portal.actions.actor import Actor
from portal.api import problems
from portal.api.problems import Forbidden
from portal.context import runtime

type View = Callable[..., ResponseReturnValue]

login_manager = LoginManager()


def _load_visitor(token: str) -> Visitor | None:
    with across_tenants(read_only=True) as tx:
        return sessions.load(tx, token)


login_manager.user_loader(_load_visitor)


def across_tenants(*, read_only: bool = False) -> AbstractContextManager[Tx]:
    """A transaction that sees every tenant: for accounts, settings and the staff's pages."""
    return runtime().portal.transaction(staff=True, read_only=read_only)


def anyone() -> Visitor | None:
    found: Visitor | None = (
        current_user._get_current_object() if current_user.is_authenticated else None
    )
    return found


def visitor(*, enrolling: bool = False) -> Visitor:
    """Whoever is fully signed in. Anyone else is sent where they need to go first."""
    found = anyone()
    back = request.full_path.rstrip("?") if request.method == "GET" else None
    if found is None:
        abort(redirect(url_for("auth.login", next=back)))
    if found.awaits_code:
        abort(redirect(url_for("auth.code", next=back)))
    if found.must_enrol and not (enrolling or runtime().deployment.sandbox):
        abort(redirect(url_for("account.page")))
    g.visitor = found
    return found


def actor() -> Actor:
    """The signed-in visitor, as an action takes them."""
    return Actor(runtime(), g.visitor.actor, request.remote_addr)


@dataclass(frozen=True, slots=True)
class Access:
    """A visitor's standing with one tenant. `role` is owner, viewer, support or operator."""

    tenant: Tenant
    role: str

    @property
    def key(self) -> int:
        return self.tenant.key

    @property
    def staff(self) -> bool:
        return self.role in ("support", "operator")

    def read(self) -> AbstractContextManager[Tx]:
        return runtime().portal.transaction(tenant=self.key, read_only=True, snapshot=True)

    def write(self) -> AbstractContextManager[Tx]:
        return runtime().portal.transaction(tenant=self.key)

    def exporter(self) -> Callable[[], AbstractContextManager[Tx]]:
        """For a download, which outlives its request and may read from a replica."""
        database, key = runtime().reports, self.key
        return lambda: database.transaction(tenant=key, read_only=True)


def for_tenant(*roles: str) -> Callable[[View], View]:
    """Passes the view an `Access` in place of the path's tenant. No roles means any."""

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(tenant: str, **segments: Any) -> ResponseReturnValue:
            who = visitor()
            with across_tenants() as tx:
                found = tenants.get(tx, tenant)
                role = who.staff_role or who.roles.get(found.key)
                if role is None:
                    raise tenants.no_such_tenant()
                if who.staff_role and request.method == "GET":
                    actor().record(tx, "tenant viewed", found, request.full_path.rstrip("?"))
            g.access = Access(found, role)
            if roles and role not in roles:
                raise Forbidden(f"this needs the role {' or '.join(roles)}")
            return view(g.access, **segments)

        return guarded

    return decorate


def for_staff(*roles: str) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(**segments: Any) -> ResponseReturnValue:
            role = visitor().staff_role
            if role is None:
                raise NotFound("there is nothing at this address")
            if roles and role not in roles:
                raise Forbidden(f"this needs the role {' or '.join(roles)}")
            return view(**segments)

        return guarded

    return decorate


def add_tenant(endpoint: str, values: dict[str, Any]) -> None:
    """Links stay within the tenant in view."""
    if "access" in g and current_app.url_map.is_endpoint_expecting(endpoint, "tenant"):
        values.setdefault("tenant", g.access.tenant.id)


def form_of(endpoint: str) -> Callable[[Callable[..., str | Response]], View]:
    """For a view that takes a form on the page `endpoint`. It returns what to tell the visitor,
    or a response; if it raises a problem, the page is shown again with what was typed."""

    def decorate(view: Callable[..., str | Response]) -> View:
        @wraps(view)
        def submit(*args: Any, **segments: Any) -> ResponseReturnValue:
            expects = current_app.url_map.is_endpoint_expecting
            place = {k: v for k, v in (request.view_args or {}).items() if expects(endpoint, k)}
            try:
                result = view(*args, **segments)
            except Problem as error:
                if isinstance(error, NotFound | Forbidden) and error.field is None:
                    raise
                g.problem, g.page_endpoint = problems.of(error), endpoint
                response = make_response(
                    current_app.view_functions[endpoint](**place), g.problem.status
                )
                response.headers.update(problems.headers(g.problem.status))
                return response
            if not isinstance(result, str):
                return result
            flash(result)
            return redirect(url_for(endpoint, **place), 303)

        return submit

    return decorate


def field(name: str) -> str:
    return request.form.get(name, "").strip()


def asked(name: str) -> str | None:
    return request.args.get(name, "").strip() or None


def understands(*names: str) -> None:
    """For a report or an export, where an ignored parameter would give other figures than meant."""
    for name, values in request.args.lists():
        if name not in names:
            known = ", ".join(names)
            raise Invalid(f"{name[:100]} is not understood here; this takes {known}", name[:100])
        if len(values) > 1:
            raise Invalid(f"{name} is given more than once", name)


def window(limit: int = 50, prefix: str = "") -> Window:
    """`?after=` pages towards newer rows, and from the very end when it is "end"."""
    if after := asked(f"{prefix}after"):
        return Window(limit, None if after == "end" else after, newer=True)
    return Window(limit, asked(f"{prefix}before"))


def see(endpoint: str, **values: Any) -> Response:
    return go(url_for(endpoint, **values))


def go(url: str) -> Response:
    return make_response(redirect(url, 303))
