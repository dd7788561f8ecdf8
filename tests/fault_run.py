"""Clients that retry, while processes are killed, commits are cut and replies are lost."""

import json
import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil
import psycopg
import requests
from psycopg.conninfo import conninfo_to_dict

from engine.core.periods import DAY, month_of, previous_month, utcnow
from engine.errors import Unavailable
from engine.invoicing import closing
from engine.payments import stripe_events
from tests.harness import event, eventually, hold, kill_postgres, turn, usd

_MAX_SECONDS = 3600
_PATIENCE_SECONDS = 120


class CommitCutter:
    """A loopback proxy for PostgreSQL that now and then hangs up just before or after a COMMIT."""

    def __init__(self, url, chance):
        place = conninfo_to_dict(url)
        self._target, self.chance, self.cuts = (
            (place["host"], int(place["port"])),
            chance,
            Counter(),
        )
        self._random, self._listener = random.Random(1), socket.create_server(("127.0.0.1", 0))
        self.place = {
            "host": "127.0.0.1",
            "port": self._listener.getsockname()[1],
            "sslmode": "disable",
        }
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _serve(self, client):
        host, port = self._target
        with (
            suppress(OSError),
            client,
            socket.socket(socket.AF_UNIX if host[0] == "/" else socket.AF_INET) as server,
        ):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.connect(f"{host}/.s.PGSQL.{port}" if host[0] == "/" else (host, port))
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            # A killed client may reset the connection, and the server must hear of that too.
            with suppress(OSError):
                while data := client.recv(1 << 20):
                    if b"COMMIT\0" in data and self._random.random() < self.chance:
                        self.cuts[when := self._random.choice(["before", "after"])] += 1
                        client.shutdown(socket.SHUT_RDWR)
                        server.sendall(data if when == "after" else b"")
                        break
                    server.sendall(data)
            server.shutdown(socket.SHUT_WR)

    @staticmethod
    def _answer(server, client):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                client.sendall(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


class FaultRun:
    """`cluster` is None on a server that is not ours to kill; its connections are ended instead."""

    def __init__(self, site, cluster, turns, kills, batch):
        self.site, self.cluster, self._turns, self._kills, self._batch = (
            site,
            cluster,
            turns,
            kills,
            batch,
        )
        self.receipts, self.billed_twice, self.errors = {}, [], []
        self.kills, self.lost_replies = Counter(), 0
        self._stop, self._deadline = threading.Event(), time.monotonic() + _MAX_SECONDS

    def run(self):
        site = self.site
        cutter = CommitCutter(site.owner_url, 0)
        site.reroute(["ingest", "payments"], **cutter.place)
        site.serve("--workers", "2")
        self._tenants = [site.tenant("20000") for _ in range(6)]
        self._tenants += [site.tenant(postpaid=True, email="a@example.com") for _ in range(2)]
        memo, cutter.chance = stripe_events.sweep(site.stripe_account), 0.02
        threads = [threading.Thread(target=self._client, args=(n,)) for n in range(8)]
        threads.append(threading.Thread(target=self._back_office))
        for thread in threads:
            thread.start()
        try:
            self._make_trouble()
        finally:
            cutter.chance, self.cuts = 0, cutter.cuts
            self._stop.set()
            for thread in threads:
                thread.join()
        self._retrying(lambda: stripe_events.sweep(site.stripe_account, memo))

    def problems(self):
        """Everything that breaks a promise."""
        stored = {
            (tenant, event_id): (f"use_{key:08x}{number:x}", charge)
            for tenant, key, event_id, number, charge in self.site.sql(
                """SELECT t.id, tenant, event_id, u.id, charge
                   FROM usage_events u JOIN tenants t USING (tenant)"""
            )
        }
        found = [*self.errors, *(f"{key} was billed twice" for key in self.billed_twice)]
        found += [
            f"{key} was acknowledged, then lost"
            for key, receipt in self.receipts.items()
            if stored.get(key) != receipt
        ]
        found += [f"{key} was never sent" for key in stored.keys() - self.receipts.keys()]
        found += [
            f"{count} holds are left"
            for (count,) in self.site.sql("SELECT count(*) FROM holds")
            if count
        ]
        for command in ("verify", "reconcile"):
            if (result := self.site.cli(command)).returncode:
                found.append(f"{command}: {result.stdout} {result.stderr}")
        return found

    def _make_trouble(self):
        chance = random.Random(2)
        while self.kills.total() < self._kills or len(self.receipts) < self._turns:
            assert time.monotonic() < self._deadline, "the run did not finish in time"
            assert not self.errors, self.errors
            progress = len(self.receipts) + self._turns // (self._kills + 1)
            eventually(lambda progress=progress: len(self.receipts) >= progress or self.errors, 180)
            time.sleep(chance.random() / 4)
            victim = ["web", "postgres", "worker"][self.kills.total() % 3]
            if victim != "postgres":
                self.kills[victim] += self._kill_child(victim == "web", chance)
            elif self.cluster:
                kill_postgres(self.cluster)
                self.cluster.revive()
                self.kills[victim] += 1
            else:
                others = "datname = current_database() AND application_name = 'turnledger'"
                self.site.sql(
                    f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
                )
                self.kills["connections"] += 1

    def _kill_child(self, web, chance):
        with suppress(psutil.Error):
            serving = {True: [], False: []}
            for child in self.site.server.children():
                serving[
                    any(c.status == psutil.CONN_LISTEN for c in child.net_connections())
                ].append(child)
            # A web process that is still starting does not listen yet, and would pass for the worker.
            if len(serving[False]) == 1 and serving[web]:
                chance.choice(serving[web]).kill()
                return 1
        return 0

    def _client(self, number):
        chance = random.Random(number)
        try:
            while not self._stop.is_set():
                tenants = chance.choices(self._tenants, k=chance.choice([1, 1, 1, self._batch]))
                when = {"occurred_at": (utcnow() - chance.choice([0, 0, 45]) * DAY).isoformat()}
                if chance.random() < 0.2:
                    path, items = "/v1/events", [event(tenant, **when) for tenant in tenants]
                else:
                    path, items = (
                        "/v1/turns",
                        [turn(t, f"0.00{chance.randint(1, 99):02}", **when) for t in tenants],
                    )
                    if len(items) == 1:
                        self._send(
                            "/v1/holds",
                            hold(tenants[0], event_id=items[0]["event_id"], attempt="a"),
                        )
                for _ in range(chance.choice([1, 1, 2])):
                    self._report(path, items, chance)
        except Exception as error:
            self.errors.append(repr(error))

    def _report(self, path, items, chance):
        while items:
            batch = len(items) > 1
            request = (f"{path}/batch", {"items": items}) if batch else (path, items[0])
            if chance.random() < 0.05:
                self._lose_the_reply(*request)
            reply = self._send(*request)
            results = (
                reply.json()["results"] if batch else [reply.json() | {"status": reply.status_code}]
            )
            for item, result in zip(items, results, strict=True):
                if result["status"] != 503:
                    assert result["status"] in (200, 201), result
                    key, receipt = (
                        (item["tenant"], item["event_id"]),
                        (result["usage_id"], usd(result["charge"])),
                    )
                    if key in self.receipts and (result["billed"] or self.receipts[key] != receipt):
                        self.billed_twice.append(key)
                    self.receipts.setdefault(key, receipt)
            items = [
                item for item, result in zip(items, results, strict=True) if result["status"] == 503
            ]

    def _lose_the_reply(self, path, body):
        payload = json.dumps(body)
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.site.key}\r\n"
        )
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.site.server.port), 5) as line,
        ):
            line.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n{payload}".encode())
            time.sleep(0.002)
            self.lost_replies += 1

    def _send(self, path, body):
        def attempt():
            reply = self.site.api.post(path, body, timeout=20)
            if reply.status_code == 503:
                raise Unavailable(reply.text)
            assert reply.ok, reply.text
            return reply

        return self._retrying(attempt)

    @staticmethod
    def _retrying(action):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(Unavailable, requests.RequestException, psycopg.OperationalError):
                return action()
            time.sleep(0.05)
        return action()

    def _back_office(self):
        """Top-ups and closes go on meanwhile, and may be interrupted anywhere."""
        chance, last = random.Random(3), previous_month(month_of((utcnow() - DAY).date()))
        while not self._stop.wait(1):
            with suppress(Unavailable, requests.RequestException):
                buyer = chance.choice(self._tenants[:-2])
                self.site.pay(self.site.start_topup(buyer, "5").checkout_url)
                month = chance.choice([last, previous_month(last)])
                closing.close(
                    self.site.runtime.payments, chance.choice(self._tenants[-2:]), month, utcnow()
                )
