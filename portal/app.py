"""The Flask application: pages, the rest of the API, and Stripe's webhook."""

import logging
import time
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from flask import Flask, Response, g, make_response, render_template, request
from flask_wtf.csrf import CSRFError, CSRFProtect
from werkzeug.exceptions import (
    HTTPException,
    MethodNotAllowed,
    RequestEntityTooLarge,
    SecurityError,
)
from werkzeug.middleware.proxy_fix import ProxyFix

from engine import errors
from portal import metrics
from portal.api import openapi, problems, schemas
from portal.api.operations import api
from portal.context import runtime
from portal.runtime import Runtime
from portal.web import access, chart_lanes, formats, forms, pages, resubmission, stripe

# A wheel carries the templates and static files inside the package; a checkout, beside it.
_PACKAGE = Path(__file__).parent
_FILES = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

# HTTP's own names for these mean little to a person.
_TITLES = {413: "Too large", 422: "That did not work"}

log = logging.getLogger(__name__)


def create_app(rt: Runtime) -> Flask:
    app = Flask(__name__, root_path=str(_FILES))
    app.extensions["turnledger"] = rt
    settings = rt.settings
    secure = settings.base_url.startswith("https://")
    app.config.update(
        SECRET_KEY=rt.secret_for("session cookie"),
        SESSION_COOKIE_NAME="__Host-turnledger" if secure else "turnledger",
        SESSION_COOKIE_SECURE=secure,
        SESSION_COOKIE_SAMESITE="Lax",
        MAX_CONTENT_LENGTH=problems.MAX_BODY_BYTES,
        WTF_CSRF_TIME_LIMIT=None,
        SEND_FILE_MAX_AGE_DEFAULT=600,
    )
    if rt.deployment.sandbox:
        # Otherwise a web page could reach the sandbox through a name of its own.
        names = [urlsplit(url).netloc for url in (settings.base_url, settings.listen_url)]
        app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost", *names]
    if hops := settings.trusted_proxies:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=hops, x_proto=1, x_host=1)  # type: ignore[method-assign]

    app.before_request(_begin)
    app.after_request(_finish)
    csrf = CSRFProtect(app)
    resubmission.install(app)
    access.login_manager.init_app(app)
    app.url_defaults(access.add_tenant)
    formats.install(app, rt.deployment.currency)
    app.add_template_global(chart_lanes.draw, "lanes")
    forms.install(app)
    openapi.document()
    for blueprint in (api, *pages.BLUEPRINTS):
        app.register_blueprint(blueprint)
    csrf.exempt(api)
    csrf.exempt(stripe.blueprint)
    app.register_error_handler(Exception, _explain)
    return app


def _begin() -> None:
    g.started = time.perf_counter()
    # PostgreSQL's text cannot hold NUL, so it stops here for every page at once.
    if "\0" in request.path:
        raise errors.NotFound("there is nothing at this address")
    for values in (
        request.args,
        request.form if request.blueprint not in ("api", "stripe") else None,
    ):
        for name, value in values.items(multi=True) if values else ():
            if "\0" in value:
                raise errors.Invalid(f"{name[:100]} contains a NUL character", name[:100])


def _finish(response: Response) -> Response:
    settings = runtime().settings
    # Browsers apply form-action to the redirect that takes the buyer to Checkout.
    checkout = "http://127.0.0.1:*" if settings.stand_in_url else "https:"
    response.headers.update(
        {
            "Content-Security-Policy": (
                "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
                f"font-src 'self'; connect-src 'self'; form-action 'self' {checkout}; "
                "base-uri 'none'; frame-ancestors 'none'"
            ),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
        }
    )
    response.headers.setdefault("Cache-Control", "no-store")
    if settings.base_url.startswith("https://"):
        response.headers["Strict-Transport-Security"] = "max-age=31536000"

    route = request.url_rule.rule if request.url_rule else "other"
    seconds = time.perf_counter() - g.get("started", time.perf_counter())
    metrics.REQUEST_SECONDS.labels(route, response.status_code).observe(seconds)
    if request.blueprint != "service" and request.endpoint != "static":
        fields = {"method": request.method, "route": route, "status": response.status_code}
        log.info("request", extra={"fields": fields | {"ms": round(seconds * 1000, 1)}})
    return response


def _problem(error: Exception) -> schemas.Problem:
    if isinstance(error, errors.Problem):
        if isinstance(error, errors.Unavailable):
            log.warning("%s", error)
        return problems.of(error)
    if isinstance(error, CSRFError):
        detail = "this form has expired; go back, reload the page and try again"
        return problems.document("invalid_request", detail, status=400)
    if isinstance(error, RequestEntityTooLarge):
        upload = request.mimetype == "multipart/form-data"
        remedy = "choose a file of at most 1 MiB" if upload else "send less"
        return problems.document("too_large", f"that is too large to send; go back and {remedy}")
    if isinstance(error, HTTPException):
        status = error.code or 500
        code = next((c for c, s in problems.STATUSES.items() if s == status), "invalid_request")
        detail = "there is nothing at this address" if status == 404 else error.description or ""
        return problems.document(code, detail, status=status)
    log.error("a request failed", exc_info=error)
    return problems.document("internal_error", "something went wrong on our side")


def _explain(error: Exception) -> Response:
    problem = _problem(error)
    if request.path.startswith(("/v1/", "/webhooks/")) or isinstance(error, SecurityError):
        response = Response(msgspec.json.encode(problem), content_type=problems.CONTENT_TYPE)
    else:
        title = _TITLES.get(problem.status) or HTTPStatus(problem.status).phrase.capitalize()
        response = make_response(render_template("error.html", problem=problem, title=title))
    response.status_code = problem.status
    response.headers.update(problems.headers(problem.status))
    if isinstance(error, MethodNotAllowed):
        response.headers["Allow"] = ", ".join(error.valid_methods or ())
    return response
