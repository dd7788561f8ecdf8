"""What the processes that `serve` starts do first: the web processes and the background worker."""

import fcntl
import gc
import logging.config
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from engine.errors import Unavailable
from portal.settings import Settings
lazy from portal.runtime import Runtime
lazy from portal.server.dispatch import Dispatcher
lazy from portal.worker.jobs import jobs
lazy from portal.worker.scheduler import Scheduler

DRAIN_SECONDS = 15
CONNECTIONS = 8192


def load_web(go_ahead: socket.socket) -> Any:
    """The code is loaded while `serve` checks the deployment. If all is well, `serve` then sends
    the settings to `go_ahead`."""
    _end_with_parent()
    # Linux stalls a process with threads each time that its table of open files must grow.
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 1, CONNECTIONS)
    with open(os.devnull) as nothing:
        os.close(fcntl.fcntl(nothing, fcntl.F_DUPFD, most))
    gc.set_threshold(20_000)
    # Naming it is what imports it, so it comes before the wait.
    dispatcher_for = Dispatcher
    # Peeking leaves the message for the other web processes, and for any that replace them.
    settings = pickle.loads(go_ahead.recv(1 << 20, socket.MSG_PEEK))
    dispatcher = dispatcher_for(_connect(settings))
    # What is loaded by now lives for good; the collector need not walk it under load.
    gc.freeze()
    # A debit needs the interpreter back a dozen times. By default it waits 5 ms for each, whenever
    # another thread is rendering a page.
    sys.setswitchinterval(0.0002)
    return dispatcher


def worker_process(settings: Settings, log_config: dict[str, object]) -> None:
    _end_with_parent()
    logging.config.dictConfig(log_config)
    run_worker(_connect(settings))


def run_worker(runtime: Runtime) -> None:
    # Where it shares cores with the web processes, their requests come first.
    os.nice(10)
    stop = threading.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda *_: stop.set())
    Scheduler(runtime.payments, jobs(runtime)).run(stop)


def _end_with_parent() -> None:
    """A child must not outlive a `serve` that was killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(DRAIN_SECONDS)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _connect(settings: Settings) -> Runtime:
    """A child waits out an outage of the database."""
    for _ in range(2400):
        with suppress(Unavailable):
            return Runtime(settings)
        time.sleep(0.25)
    return Runtime(settings)
