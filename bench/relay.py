"""A relay on loopback that stands for the network between the app and PostgreSQL."""

import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Self

import psycopg


class Relay:
    """Delays each answer, and counts the times that a client speaks after it has been answered."""

    def __init__(self, database_url: str, delay_seconds: float) -> None:
        with psycopg.connect(database_url) as server:
            self._host, self._port = server.info.host, server.info.port
        self._delay = delay_seconds
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = {"host": "127.0.0.1", "port": str(self._listener.getsockname()[1])}
        self.round_trips = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _connect(self) -> socket.socket:
        if self._host.startswith("/"):
            server = socket.socket(socket.AF_UNIX)
            server.connect(f"{self._host}/.s.PGSQL.{self._port}")
            return server
        server = socket.create_connection((self._host, self._port))
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def _serve(self, client: socket.socket) -> None:
        answers: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        answered = threading.Event()

        def receive() -> None:
            with suppress(OSError):
                while data := server.recv(1 << 16):
                    answers.put((time.monotonic() + self._delay, data))
            answers.put((0, b""))

        def deliver() -> None:
            with suppress(OSError):
                while (answer := answers.get())[1]:
                    time.sleep(max(answer[0] - time.monotonic(), 0))
                    answered.set()
                    client.sendall(answer[1])
                client.shutdown(socket.SHUT_RDWR)

        with client, self._connect() as server, suppress(OSError):
            for work in (receive, deliver):
                threading.Thread(target=work, daemon=True).start()
            while data := client.recv(1 << 16):
                if answered.is_set():
                    answered.clear()
                    self.round_trips += 1
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)
