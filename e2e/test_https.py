"""Signing in through a proxy that ends TLS, as a deployment is reached."""

import socket
import socketserver
import threading
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector

import pytest

from tests.callers import PASSWORD


@pytest.fixture
def proxy(certificate):
    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                certificate.server.wrap_socket(self.request, server_side=True) as outside,
                socket.create_connection(("127.0.0.1", server.target)) as inside,
                DefaultSelector() as waiting,
            ):
                waiting.register(outside, EVENT_READ, inside)
                waiting.register(inside, EVENT_READ, outside)
                while True:
                    for ready, _ in waiting.select():
                        if not (data := ready.fileobj.recv(1 << 16)):
                            return
                        ready.data.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_session_cookie_is_secure_and_forms_work_over_https(chromium, new_site, proxy):
    url = f"https://127.0.0.1:{proxy.server_address[1]}"
    stripe = {"stripe_key": "sk_test_x", "stripe_webhook_secret": "whsec_x"}
    site = new_site(public_url=url, payments="stripe-test", **stripe).serve("--no-worker")
    proxy.target = site.server.port
    owner = site.user("owner", tenant := site.tenant())
    with chromium.new_context(base_url=url, ignore_https_errors=True) as context:
        page = context.new_page()
        page.goto("/login")
        page.get_by_label("Email").fill(owner)
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(f"{url}/t/{tenant.id}/")

        assert [(c["name"], c["secure"], c["httpOnly"]) for c in context.cookies()] == [
            ("__Host-turnledger", True, True)
        ]
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{url}/login*")
