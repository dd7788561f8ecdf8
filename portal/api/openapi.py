"""The OpenAPI 3.1 description, generated from the types that validate requests."""

import re
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from engine.metering.requests import HoldRequest, Release
from portal.api import guide, ingest, lists, manage, problems, read, reports, schemas
from portal.api.operations import OPERATIONS, Operation

# Importing these modules is what registers their operations.
_REGISTERED = manage, lists, read, reports

_ERRORS = (401, 403, 404, 413, 422, 503)
_RESULTS = (schemas.Receipt, schemas.EventConflict, schemas.Problem)
_GIVES: dict[type, dict[int, Any]] = {
    HoldRequest: {201: schemas.HoldPlaced, 200: schemas.HoldTaken, 402: schemas.Problem},
    Release: {200: schemas.HoldReleased},
}
_BILLING = {
    201: schemas.Receipt,
    200: schemas.Receipt,
    402: schemas.Problem,
    409: schemas.EventConflict,
}


def operations() -> list[Operation]:
    ingesting = [
        Operation("POST", path, "ingest", route.summary, schemas.Batch[route.body], {200: _RESULTS})  # type: ignore[name-defined]
        if route.batch
        else Operation(
            "POST", path, "ingest", route.summary, route.body, _GIVES.get(route.body, _BILLING)
        )
        for path, route in ingest.ROUTES.items()
    ]
    return ingesting + sorted(OPERATIONS, key=lambda operation: operation.scope)


@cache
def document() -> dict[str, Any]:
    every = operations()
    given = [kind for op in every for kind in op.gives.values() if kind is not _RESULTS]
    kinds = list(dict.fromkeys([*_RESULTS, *given, *(op.takes for op in every if op.has_body)]))
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    refs: dict[Any, Any] = dict(zip(kinds, found, strict=True))
    results = {"type": "array", "items": {"anyOf": [refs[kind] for kind in _RESULTS]}}
    refs[_RESULTS] = {"type": "object", "required": ["results"], "properties": {"results": results}}

    paths: dict[str, Any] = {}
    for op in every:
        paths.setdefault(op.path, {})[op.method.lower()] = _describe(op, refs)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "turnledger",
            "version": version("turnledger"),
            "description": "Report metered LLM use, and read what it was charged.",
        },
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(op: Operation, refs: dict[Any, Any]) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", op.path)
    ]
    if "Idempotency-Key" in op.summary:
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}})
    described: dict[str, Any] = {
        "operationId": re.sub(r"\W+", "_", f"{op.method.lower()}{op.path[3:]}").strip("_"),
        "summary": op.summary,
        "tags": [op.scope],
        "security": [{"key": [op.scope]}],
        "parameters": parameters,
    }
    if op.has_body:
        content = {"application/json": {"schema": refs[op.takes]}}
        if example := guide.EXAMPLES.get(f"{op.method} {op.path}"):
            content["application/json"]["example"] = example
        described["requestBody"] = {"required": True, "content": content}
    else:
        [query] = msgspec.json.schema_components([op.takes])[1].values()
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    described["responses"] = {
        str(status): {
            "description": HTTPStatus(status).phrase,
            "content": {
                "application/json" if status < 400 else problems.CONTENT_TYPE: {
                    "schema": refs[kind]
                }
            },
        }
        for status, kind in sorted((op.gives | dict.fromkeys(_ERRORS, schemas.Problem)).items())
    }
    return described
