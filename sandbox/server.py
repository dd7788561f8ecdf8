"""Runs the stand-in on a loopback port, in threads of the calling process."""

import logging
import socket
import threading
from contextlib import suppress

import psycopg
from flask import Flask, Response
from werkzeug.exceptions import HTTPException
from werkzeug.serving import make_server

from sandbox import api, controls, customers, pages
from sandbox.store import Refusal, Store
from sandbox.webhooks import Courier

TRIAL_CODE = "TRIAL5"


def create_app(store: Store, courier: Courier) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=1 << 20, TRUSTED_HOSTS=["127.0.0.1", "localhost"])
    for module in (api, controls, pages):
        app.register_blueprint(module.blueprint(store, courier))

    @app.errorhandler(Refusal)
    def refuse(refusal: Refusal) -> Response:
        return api.reply(refusal.status, refusal.body)

    @app.errorhandler(HTTPException)
    def unknown(error: HTTPException) -> Response:
        return refuse(Refusal(f"The stand-in does not serve this: {error.name}", error.code or 400))

    @app.errorhandler(psycopg.OperationalError)
    def down(error: Exception) -> Response:
        return refuse(Refusal("The stand-in's database did not answer.", 503, type="api_error"))

    return app


class StandIn:
    """Without `endpoint` it answers calls and leaves webhooks to a stand-in that has one."""

    def __init__(
        self, database_url: str, secret: str, currency: str, endpoint: str | None = None
    ) -> None:
        self._store = Store(database_url)
        self.courier = Courier(self._store, endpoint, secret)
        self._stopping = threading.Event()
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with self._store.open() as objects:
            # On the port it had before, if that is free, links to open checkouts still work.
            last = objects.find("listener", "listener") if endpoint else None
            try:
                listener.bind(("127.0.0.1", last["port"] if last else 0))
            except OSError:
                listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            if endpoint:
                objects.put({"id": "listener", "object": "listener", "port": port})
            if not objects.list("promotion_code", {"code": TRIAL_CODE}):
                coupon = customers.create_coupon(
                    objects, {"amount_off": 500, "currency": currency.lower()}
                )
                promotion = {"type": "coupon", "coupon": coupon["id"]}
                customers.create_promotion_code(
                    objects, {"code": TRIAL_CODE, "promotion": promotion}
                )
            self.url = f"http://127.0.0.1:{port}"
            logging.getLogger("werkzeug").setLevel(logging.WARNING)
            app = create_app(self._store, self.courier)
            listener.listen(128)
            with listener:
                self._server = make_server("127.0.0.1", port, app, True, fd=listener.fileno())
        threading.Thread(
            target=self._server.serve_forever, args=[0.05], name="stand-in", daemon=True
        ).start()
        threading.Thread(target=self._retry_webhooks, name="webhooks", daemon=True).start()

    def _retry_webhooks(self) -> None:
        while not self._stopping.wait(1):
            with suppress(psycopg.OperationalError):
                self.courier.deliver()

    def stop(self) -> None:
        self._stopping.set()
        self._server.shutdown()
        self._store.close()
