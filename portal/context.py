"""What a request can reach."""

from flask import current_app, request

from portal.runtime import Runtime


def runtime() -> Runtime:
    found: Runtime = current_app.extensions["turnledger"]
    return found


def absolute(path: str) -> str:
    """Only a sandbox, which answers to loopback names alone, takes its address from the request."""
    settings = runtime().settings
    if runtime().deployment.sandbox and settings.public_url is None:
        return request.host_url.rstrip("/") + path
    return settings.base_url + path
