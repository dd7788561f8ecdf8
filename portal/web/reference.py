"""The API reference, drawn on the server from the OpenAPI description."""

from typing import Any

from flask import Blueprint, render_template

from portal.api import openapi

blueprint = Blueprint("reference", __name__)


@blueprint.get("/openapi.json")
def source() -> dict[str, Any]:
    return openapi.document()


@blueprint.get("/docs")
def page() -> str:
    return render_template("reference.html", spec=openapi.document())
