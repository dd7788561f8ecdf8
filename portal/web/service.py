"""Health, metrics, the typeface, and the operator's colour and logo."""

import hmac
import logging

import fontpkg_inter
from flask import Blueprint, Response, request, send_file
from prometheus_client import CONTENT_TYPE_LATEST

from engine.admin import schema
from engine.errors import NotFound, Problem
from portal import metrics
from portal.accounts import branding
from portal.api import problems
from portal.context import runtime
from portal.web.formats import brand

blueprint = Blueprint("service", __name__)

log = logging.getLogger(__name__)

_CACHED = {"Cache-Control": "public, max-age=86400"}


@blueprint.get("/healthz")
def ready() -> Response:
    """Ready means that a debit could be committed now."""
    try:
        with runtime().ingest.transaction(read_only=True) as tx:
            schema.check_current(tx)
        runtime().billing.check_ready()
    except Problem as problem:
        log.warning("not ready: %s", problem)
        reason = problems.of(problem).detail
        return Response(f"not ready: {reason}\n", 503, problems.headers(503), mimetype="text/plain")
    return Response("ready\n", mimetype="text/plain")


@blueprint.get("/metrics")
def prometheus() -> Response:
    expected = runtime().settings.metrics_token
    if expected is None:
        raise NotFound("metrics are off until TURNLEDGER_METRICS_TOKEN is set")
    given = problems.bearer(request.headers.get("Authorization", ""))
    if not hmac.compare_digest(given.encode(), expected.encode()):
        raise problems.Unauthorized("send the metrics token as `Authorization: Bearer TOKEN`")
    return Response(metrics.render(runtime().portal), content_type=CONTENT_TYPE_LATEST)


@blueprint.get("/inter.ttf")
def typeface() -> Response:
    file = fontpkg_inter.ROOT / "files" / "Inter[opsz,wght].ttf"
    return send_file(file, "font/ttf", max_age=30 * 86_400)


@blueprint.get("/brand.css")
def brand_css() -> Response:
    light, dark = (branding.readable(brand().colour, on_dark=on) for on in (False, True))
    css = f":root{{--accent:{light}}}@media (prefers-color-scheme:dark){{:root{{--accent:{dark}}}}}"
    return Response(css, headers=_CACHED, mimetype="text/css")


@blueprint.get("/logo.png")
def logo() -> Response:
    if brand().logo is None:
        raise NotFound("there is no logo")
    return Response(brand().logo, headers=_CACHED, mimetype="image/png")
