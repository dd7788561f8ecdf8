"""The API reference, drawn on the server from the OpenAPI description."""

import re
from typing import Any

from flask import Blueprint, render_template

from engine.pricing import listing
from portal.api import guide, openapi, problems
from portal.context import absolute
from portal.web.access import across_tenants

blueprint = Blueprint("reference", __name__)


@blueprint.get("/openapi.json")
def source() -> dict[str, Any]:
    return openapi.document()


@blueprint.get("/docs")
def page() -> str:
    # The page is public, so it leaves out the providers that only the operator has priced.
    with across_tenants(read_only=True) as tx:
        providers = listing.providers(tx, "catalogue")
    return render_template(
        "reference.html",
        spec=openapi.document(),
        base_url=absolute(""),
        examples=guide.EXAMPLES,
        example_path=lambda path: re.sub(r"\{\w+\}", "ID", path.replace("{tenant}", "acme")),
        providers=providers,
        errors=[(status, code, guide.ERRORS[code]) for code, status in problems.STATUSES.items()],
    )
