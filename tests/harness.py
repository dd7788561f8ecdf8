"""A whole deployment to test against: its own database, a real `serve`, and the stand-in.

Money reaches a test's wallet as it reaches anyone's: through Checkout.
"""

import functools
import itertools
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from unittest import mock

import psutil
import psycopg
import requests
from argon2 import PasswordHasher
from click.testing import CliRunner
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from engine import upkeep
from engine.admin import citus, migrating, roles
from engine.admin.owner import as_owner
from engine.audit.verify import verify
from engine.core.periods import utcnow
from engine.money import format_amount, parse_amount
from engine.payments import purchases, settlement
from engine.pricing import catalogue, changes
from engine.stripe_api import customers
from engine.tenants import tenants, wallets
from portal import settings
from portal.accounts import keys, users
from portal.cli import main
from portal.cli.secret_key import encrypt_secrets
from portal.runtime import Runtime
from tests.callers import PASSWORD, Api, Browser

SHARED = Path(__file__).parents[2] / "shared"
TURNLEDGER = str(Path(sys.executable).with_name("turnledger"))
CITUS_URL = os.environ.get("TURNLEDGER_TEST_CITUS_URL")
SECRET_KEY = "the-key-of-every-test-deployment"
CARD = "4242424242424242"
# A million input tokens of the test model cost 3, so 100,000 cost 0.30.
RATES = {"input": "3", "cache_read": "0.30", "cache_write": "3.75", "output": "15"}

_numbers = itertools.count()
_catalogue = functools.cache(lambda entries=catalogue.entries: list(entries()))
# A hash names its own cost, so this one makes each test's sign-in quick.
_PASSWORD_HASH = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1).hash(PASSWORD)


def usd(text):
    return -usd(text[1:]) if text.startswith("-") else parse_amount(text, "amount")


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def turn(tenant, costing="0.10", event_id=None, **more):
    """A turn of the `penny` model, whose cost is a millionth for each input token."""
    return {
        "tenant": tenant.id,
        "event_id": event_id or unique("turn"),
        "provider": "test",
        "model": "penny",
        "tokens": {"input": int(Decimal(costing) * 1_000_000)},
    } | more


def hold(tenant, amount="0.10", event_id=None, **more):
    return {
        "tenant": tenant.id,
        "event_id": event_id or unique("turn"),
        "provider": "test",
        "model": "penny",
        "max_input_tokens": int(Decimal(amount) * 1_000_000),
        "max_output_tokens": 0,
    } | more


def event(tenant, units=1, event_id=None, **more):
    """Units of the `page` meter, at 0.01 each."""
    fields = {"tenant": tenant.id, "event_id": event_id or unique("event"), "event_type": "page"}
    return fields | {"units": units} | more


def race(count, action):
    """Run `action(n)` in `count` threads that start together."""
    barrier = threading.Barrier(count)

    def racer(n):
        barrier.wait()
        return action(n)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(racer, range(count)))


def eventually(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.05)
    return result


def cmdline(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def kill_postgres(cluster):
    """SIGKILL the server and all its children at once."""
    server = cluster.server()
    server.suspend()
    for process in (*server.children(), server):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: cluster.server() is None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**more):
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TURNLEDGER_") or "BIN" in k}
    return kept | {"NO_PROXY": "127.0.0.1,localhost"} | more


def run_cli(environment, *args, stdin=None, program=TURNLEDGER, **options):
    command = [program, *map(str, args)]
    return subprocess.run(
        command,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )


def new_database(server_url):
    """An empty database on the server; on Citus, on every node. Returns the owner's URL."""
    name = f"t{secrets.token_hex(5)}"
    with psycopg.connect(server_url, autocommit=True) as server:
        nodes = [(server.info.host, server.info.port)]
        if server_url == CITUS_URL:
            nodes += server.execute("SELECT * FROM citus_get_active_worker_nodes()").fetchall()
    for host, port in nodes:
        with psycopg.connect(server_url, host=host, port=port, autocommit=True) as node:
            node.execute(f"CREATE DATABASE {name}")
        if server_url == CITUS_URL:
            with psycopg.connect(server_url, host=host, port=port, dbname=name) as node:
                node.execute("CREATE EXTENSION citus")
    url = make_conninfo(server_url, dbname=name)
    if server_url == CITUS_URL:
        with psycopg.connect(url, autocommit=True) as coordinator:
            coordinator.execute(f"ALTER DATABASE {name} SET citus.shard_count = 4")
            coordinator.execute("SELECT citus_set_coordinator_host(%s, %s)", nodes[0])
            for worker in nodes[1:]:
                coordinator.execute("SELECT citus_add_node(%s, %s)", worker)
    return url


def _initialise(server_url, payments, markup, currency):
    owner_url, passwords = new_database(server_url), roles.new_passwords()
    with mock.patch.object(catalogue, "entries", _catalogue):
        terms = {"markup": Decimal(markup), "minimum": usd("0.001"), "currency": currency}
        migrating.initialise(owner_url, passwords, payments=payments, **terms)
    encrypt_secrets(
        settings.Settings(Path(), {"owner": owner_url}, secret_keys=(SECRET_KEY,)), None
    )
    return owner_url, passwords


_template = functools.cache(_initialise)


def initialised(server_url, *terms):
    """A database as `init` leaves it, copied from a template. Returns its URL and passwords."""
    if server_url == CITUS_URL:
        owner_url, passwords = _initialise(server_url, *terms)
        with as_owner(owner_url) as tx:
            citus.distribute(tx)
        return owner_url, passwords
    template_url, passwords = _template(server_url, *terms)
    template, name = conninfo_to_dict(template_url)["dbname"], f"t{secrets.token_hex(5)}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        server.execute(f"REVOKE ALL ON DATABASE {name} FROM PUBLIC")
        for role, password in passwords.items():
            # The copy's grants and policies name the template's roles, so its own inherit those.
            server.execute(
                f"CREATE ROLE {name}_{role} LOGIN PASSWORD '{password}' IN ROLE {template}_{role}"
            )
            server.execute(f"GRANT CONNECT ON DATABASE {name} TO {name}_{role}")
    return make_conninfo(server_url, dbname=name), passwords


class Server:
    """A `turnledger serve` process."""

    def __init__(self, environment, log, *args, port=None, command=(TURNLEDGER, "serve")):
        self.port, self.log = port or free_port(), log
        self.url = f"http://127.0.0.1:{self.port}"
        with open(log, "a") as output:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port), *args],
                env=environment,
                cwd=Path(log).parent,
                stdout=output,
                stderr=output,
            )
        try:
            eventually(self.is_ready, 120)
        except BaseException:
            self.stop()
            raise

    def is_ready(self):
        assert self.process.poll() is None, Path(self.log).read_text()[-3000:]
        try:
            return requests.get(f"{self.url}/healthz", timeout=5).ok
        except requests.RequestException:
            return False

    def children(self):
        """The web processes and the background worker."""
        found = psutil.Process(self.process.pid).children()
        return [child for child in found if "spawn_main" in " ".join(cmdline(child))]

    def peak_megabytes(self):
        status = [Path(f"/proc/{child.pid}/status") for child in self.children()]
        if not status[0].exists():
            return max(child.memory_info().rss for child in self.children()) >> 20
        return max(int(re.search(r"VmHWM:\s*(\d+)", file.read_text())[1]) for file in status) >> 10

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Site:
    """A deployment. `runtime` is this process's own connection to it.

    `existing` is the owner's URL and the passwords of a database to migrate and use.
    """

    def __init__(
        self,
        server_url,
        folder,
        *,
        payments="sandbox",
        markup="1",
        currency="USD",
        existing=None,
        **variables,
    ):
        self.folder, self.server = folder, None
        self.owner_url, passwords = existing or initialised(server_url, payments, markup, currency)
        self.urls = {
            role: roles.role_url(self.owner_url, role, passwords[role]) for role in passwords
        }
        self.urls["owner"] = self.owner_url
        self.environment = clean_environment(
            TURNLEDGER_HOME=str(folder),
            # An earlier release had no key, and `migrate` must make one.
            TURNLEDGER_SECRET_KEY="" if existing else SECRET_KEY,
            **{settings.url_variable(role): url for role, url in self.urls.items()},
            **{f"TURNLEDGER_{name.upper()}": value for name, value in variables.items()},
        )
        if existing:
            assert self.cli("migrate").returncode == 0
        self.runtime = Runtime(settings.load(self.environment))
        self.billing = self.runtime.billing
        with self.staff() as tx:
            changes.add_price(tx, "test", "penny", {"input": "1", "output": "2"})
            changes.add_price(tx, "test", "model", RATES)
            changes.add_meter(tx, "page", "0.01")
        self.key = self.new_key("ingest", "manage")

    def serve(self, *args):
        """Start `serve`. This process then talks to that server's Stripe stand-in."""
        self.server = Server(self.environment, self.folder / "serve.log", *args)
        self.url, self.api = self.server.url, Api(self.server.url, self.key)
        if self.runtime.deployment.sandbox:
            [(port,)] = self.sql(
                "SELECT body ->> 'port' FROM sandbox_objects WHERE id = 'listener'"
            )
            stand_in = f"http://127.0.0.1:{port}"
            self.runtime.settings = replace(
                self.runtime.settings, stand_in_url=stand_in, listen_url=self.url
            )
            self.runtime.__dict__.pop("stripe_account", None)
        return self

    def reroute(self, roles=("portal", "ingest", "payments"), **place):
        """Make the next `serve` reach the database another way."""
        for role in roles:
            self.environment[settings.url_variable(role)] = make_conninfo(self.urls[role], **place)

    def close(self):
        if self.server is not None:
            self.server.stop()
        self.runtime.close()

    @property
    def stripe_account(self):
        return self.runtime.stripe_account

    @property
    def stripe(self):
        """The stand-in over plain HTTP, for its controls."""
        return Api(self.stripe_account.settings.base_url, "sk_test_anything")

    def control(self, path, **body):
        reply = self.stripe.post(f"/sandbox/{path}", body)
        assert reply.ok, reply.text
        return reply.json()

    def staff(self):
        return self.runtime.portal.transaction(staff=True)

    def sql(self, statement, params=None, role="owner", settings=()):
        with psycopg.connect(self.urls[role]) as connection:
            # Each by itself, since Citus repeats to its workers the whole text that holds a SET.
            for setting in settings:
                connection.execute(f"SET LOCAL {setting}")
            cursor = connection.execute(statement, params)
            return cursor.fetchall() if cursor.description else cursor.rowcount

    def tamper(self, statement, params=None):
        """As a superuser, past every trigger and key."""
        with psycopg.connect(self.owner_url) as connection:
            connection.execute("SET LOCAL session_replication_role = replica")
            assert connection.execute(statement, params).rowcount

    @contextmanager
    def locked(self, tenant):
        with psycopg.connect(self.owner_url) as connection:
            connection.execute("SELECT FROM wallets WHERE tenant = %s FOR UPDATE", [tenant.key])
            yield

    def cli(self, *args, stdin=None):
        """Run a command in this process. `run_cli` starts the real program, which is slower."""
        # A command that lowers its priority would slow every later test in this process.
        with mock.patch("os.nice"):
            ran = CliRunner().invoke(
                main, list(map(str, args)), stdin, self.environment, catch_exceptions=False
            )
        # Whether a command reports its progress depends on how busy the machine is.
        errors = re.sub(r"(?m)^[A-Z][\w ]*: [\d,]+( \(\d+%\))?\n", "", ran.stderr)
        return subprocess.CompletedProcess(args, ran.exit_code, ran.stdout, errors)

    def new_key(self, *scopes, tenant=None):
        with self.staff() as tx:
            return keys.create(tx, "test", scopes, tenant)

    def tenant(self, balance=None, name=None, **options):
        """A new tenant. A balance too small to pay in is left over from a larger top-up."""
        tenant_id = unique("tenant")
        with self.staff() as tx:
            tenant, _ = tenants.create(tx, tenant_id, name or tenant_id.title(), **options)
        if balance is not None:
            paid = max(usd(balance), usd("1"))
            self.top_up(tenant, format_amount(paid))
            if paid > usd(balance):
                self.billing.debit([turn(tenant, format_amount(paid - usd(balance)))])
        return tenant

    def find_tenant(self, tenant_id):
        with self.staff() as tx:
            return tenants.get(tx, tenant_id)

    def start_topup(self, tenant, amount, **options):
        back = f"{self.runtime.settings.listen_url}/checkout/{{}}/return".format
        purchase = purchases.Purchase(usd(amount), **options)
        return purchases.start(self.stripe_account, tenant, purchase, back)[0]

    def customer(self, tenant):
        return customers.ensure(self.stripe_account, tenant)

    def pay(self, checkout_url, card=CARD):
        return requests.post(checkout_url, {"card_number": card}, allow_redirects=False, timeout=60)

    def top_up(self, tenant, amount, card=CARD, **options):
        topup = self.start_topup(tenant, amount, **options)
        assert self.pay(topup.checkout_url, card).status_code == 303
        return settlement.settle(self.stripe_account, topup.id)

    def user(self, role, tenant=None):
        email = f"{unique(role)}@example.com"
        with self.staff() as tx:
            users.grant(tx, users.create(tx, email, _PASSWORD_HASH), role, tenant and tenant.key)
        return email

    def browser(self, role=None, tenant=None):
        browser = Browser(self.url)
        if role:
            browser.email = self.user(role, tenant)
            assert browser.sign_in(browser.email).ok
        return browser

    def wallet(self, tenant):
        with self.runtime.payments.transaction() as tx:
            return wallets.standing(tx, tenant.key, utcnow())

    def balance(self, tenant):
        return self.wallet(tenant).balance

    def count(self, table, tenant):
        return self.sql(f"SELECT count(*) FROM {table} WHERE tenant = %s", [tenant.key])[0][0]

    def roll_up(self):
        while upkeep.catch_up(self.runtime.payments_billing):
            pass

    def faults(self, tenant=None):
        return [str(fault) for fault in verify(self.runtime.payments, tenant)]
