"""`serve`: web processes, the background worker and, in a sandbox, the Stripe stand-in."""

import errno
import ipaddress
import logging
import logging.config
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels
lazy import httpx2

from engine.core.roles import ROLES
from engine.errors import Misconfigured
from portal.local.cluster import Cluster
from portal.server import children, logs
from portal.server.children import CONNECTIONS, DRAIN_SECONDS
from portal.settings import Settings
lazy from portal.runtime import Runtime

log = logging.getLogger(__name__)


def default_workers() -> int:
    """PostgreSQL needs cores too, and fewer processes share larger commits."""
    return min(max((os.cpu_count() or 1) // 2, 1), 4)


def serve(
    settings: Settings,
    cluster: Cluster | None,
    *,
    host: str,
    port: int,
    workers: int,
    with_worker: bool,
    log_level: str,
    set_up: Callable[[], None],
    on_ready: Callable[[Runtime], None],
) -> None:
    """Runs until SIGTERM or SIGINT, then lets requests in flight finish.

    The web processes take as long to load as `set_up` and the checks do, so they start at once.
    They answer nothing until they are given the go-ahead.
    """
    log_config = logs.config(log_level)
    logging.config.dictConfig(log_config)
    address, port = _free_address(host, port)
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    listen_url = f"http://{f'[{local}]' if ':' in local else local}:{port}"
    # The processes that serve never learn the owner's URL, or the key that writes coupons.
    urls = {role: settings.url(role) for role in ROLES}
    for secret in ("TURNLEDGER_DATABASE_URL", "TURNLEDGER_STRIPE_ADMIN_KEY"):
        os.environ.pop(secret, None)
    stop, failed = threading.Event(), threading.Event()
    to_web, go_ahead = socket.socketpair()

    def start_and_supervise() -> None:
        set_up()
        with closing(Runtime(replace(settings, urls=urls, listen_url=listen_url))) as runtime:
            _check(runtime, address)
            if runtime.deployment.sandbox:
                runtime.start_stand_in(f"{listen_url}/webhooks/stripe")
            runtime.stripe_settings().check(runtime.deployment)
            to_web.sendall(pickle.dumps(runtime.settings))
            threading.Thread(
                target=_when_ready, args=(runtime, on_ready, stop, failed), daemon=True
            ).start()
            _supervise(cluster, (runtime.settings, log_config) if with_worker else None, stop)

    _keep_interrupts_from_children()
    with (
        to_web,
        go_ahead,
        tempfile.TemporaryDirectory(prefix="turnledger-metrics-") as metrics_folder,
        ThreadPoolExecutor(1) as beside,
    ):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        supervising = beside.submit(start_and_supervise)
        try:
            supervising.add_done_callback(lambda _: None if stop.is_set() else _shut_down())
            _run_web(go_ahead, address, port, workers, log_config)
        finally:
            stop.set()
            supervising.result()
    if failed.is_set():
        raise Misconfigured("could not finish starting; the log above says why")


def _shut_down() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _keep_interrupts_from_children() -> None:
    """Ctrl+C reaches every process of the terminal, and one that is still starting would print a
    traceback. Children inherit this thread's mask, so only `serve` hears it, and stops them."""

    def pass_on() -> None:
        while signal.sigwait({signal.SIGINT}):
            signal.pthread_kill(main_thread, signal.SIGTERM)

    main_thread = threading.get_ident()
    # This helper of `multiprocessing` would lift the mask if it were started later.
    resource_tracker.ensure_running()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    threading.Thread(target=pass_on, daemon=True).start()


def _run_web(
    go_ahead: socket.socket, address: str, port: int, workers: int, log_config: dict[str, Any]
) -> None:
    # The usual limit of 1,024 open files would let a few idle clients shut out everyone else.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * CONNECTIONS)), hard))
    while True:
        server = Granian(
            "turnledger",
            address=address,
            port=port,
            interface=Interfaces.RSGI,
            http=HTTPModes.http1,
            websockets=False,
            workers=workers,
            backpressure=CONNECTIONS,
            respawn_failed_workers=True,
            respawn_interval=0,
            workers_kill_timeout=DRAIN_SECONDS,
            log_dictconfig=log_config,
            log_level=LogLevels.warning,
        )
        # Granian takes two deaths within seconds for a crash loop, and exits. Start-up has
        # already been checked here, so a process that dies is always worth starting again.
        with suppress(SystemExit):
            server.serve(target_loader=partial(children.load_web, go_ahead), wrap_loader=False)
        if server.interrupt_signal:
            return


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Granian shares ports, so it would not notice another server on this one."""
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
            return str(place[0]), probe.getsockname()[1]
    except OSError as error:
        hint = "; choose another with --port" if error.errno == errno.EADDRINUSE else ""
        raise Misconfigured(f"cannot listen on {host}:{port}: {error.strerror}{hint}") from None


def _check(runtime: Runtime, address: str) -> None:
    runtime.check_roles()
    runtime.check_secret_key()
    if runtime.deployment.sandbox and not ipaddress.ip_address(address).is_loopback:
        raise Misconfigured(
            "a sandbox listens on loopback only, because anyone who reaches it can pay with "
            "play money; to serve others, `init` a new database with --payments stripe-test"
        )
    if not runtime.deployment.sandbox:
        runtime.stripe_settings().check(runtime.deployment)
    if runtime.deployment.live and not runtime.settings.base_url.startswith("https://"):
        raise Misconfigured("set TURNLEDGER_PUBLIC_URL to the portal's https:// address")


def _supervise(
    cluster: Cluster | None,
    worker: tuple[Settings, dict[str, object]] | None,
    stop: threading.Event,
) -> None:
    """Start the background worker and the private cluster again if they die."""
    process = None
    try:
        while not stop.is_set():
            if cluster is not None:
                try:
                    cluster.revive()
                except (Misconfigured, OSError) as error:
                    log.error("%s", error)
            if worker is not None and (process is None or not process.is_alive()):
                process = multiprocessing.get_context("spawn").Process(
                    target=children.worker_process, args=worker
                )
                process.start()
            stop.wait(0.5)
    finally:
        if process is not None and process.is_alive():
            process.terminate()
            process.join(DRAIN_SECONDS)
            process.kill()


def _when_ready(
    runtime: Runtime,
    on_ready: Callable[[Runtime], None],
    stop: threading.Event,
    failed: threading.Event,
) -> None:
    health = f"{runtime.settings.listen_url}/healthz"
    with httpx2.Client(trust_env=False) as client:
        while not stop.wait(0.05):
            with suppress(httpx2.HTTPError):
                client.get(health).raise_for_status()
                break
        else:
            return
    try:
        on_ready(runtime)
    except Exception:
        log.exception("could not finish starting")
        failed.set()
        _shut_down()
