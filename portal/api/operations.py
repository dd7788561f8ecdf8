"""Declares an API operation once, for Flask and for the reference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from flask import Blueprint, Response, request

from engine.core.database import Tx
from engine.core.models.tenants import Tenant
from engine.core.validation import decode, explain
from engine.errors import Invalid
from engine.tenants import tenants
from portal.accounts.keys import Key
from portal.actions.actor import Actor
from portal.api import problems
from portal.context import runtime

api = Blueprint("api", __name__, url_prefix="/v1")


@dataclass(frozen=True, slots=True)
class Call:
    key: Key
    path: dict[str, str]

    @property
    def actor(self) -> Actor:
        return Actor(runtime(), f"key {self.key.id}", request.remote_addr)

    def tenant(self) -> Tenant:
        """A tenant that the key may not see is the same as one that does not exist."""
        if self.key.tenant not in (None, self.path["tenant"]):
            raise tenants.no_such_tenant()
        with runtime().portal.transaction(staff=True, read_only=True) as tx:
            return tenants.get(tx, self.path["tenant"])

    @contextmanager
    def reading(self) -> Iterator[tuple[Tx, Tenant]]:
        tenant = self.tenant()
        with runtime().portal.transaction(tenant=tenant.key, read_only=True, snapshot=True) as tx:
            yield tx, tenant


@dataclass(frozen=True, slots=True)
class Operation:
    """`takes` is the body's type or, for GET and DELETE, the query's."""

    method: str
    path: str
    scope: str
    summary: str
    takes: Any
    gives: dict[int, Any]

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PATCH")


OPERATIONS: list[Operation] = []


def operation[Handler: Callable[[Call, Any], tuple[int, Any]]](
    route: str, scope: str, takes: Any, gives: dict[int, Any], *, whole_deployment: bool = False
) -> Callable[[Handler], Handler]:
    """The handler's docstring is the summary. It returns a status and a body."""
    method, path = route.split()

    def register(handler: Handler) -> Handler:
        spec = Operation(
            method, f"/v1{path}", scope, (handler.__doc__ or "").rstrip("."), takes, gives
        )
        OPERATIONS.append(spec)

        def view(**segments: str) -> Response:
            secret = problems.bearer(request.headers.get("Authorization", ""))
            key = problems.authorise(runtime().keys.look_up(secret), scope)
            if whole_deployment and key.tenant is not None:
                raise problems.Forbidden("this needs a key that is not tied to a tenant")
            given = decode(request.get_data(), takes) if spec.has_body else _query(takes)
            status, body = handler(Call(key, segments), given)
            return Response(msgspec.json.encode(body), status, content_type="application/json")

        rule = path.replace("{", "<").replace("}", ">")
        api.add_url_rule(rule, handler.__name__, view, methods=[method])
        return handler

    return register


def _query(kind: Any) -> Any:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise Invalid(f"{name[:100]} is given more than once", name[:100])
    given = {name: value for name, value in request.args.items() if value != ""}
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise explain(error) from None
