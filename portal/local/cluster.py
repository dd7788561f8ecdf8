"""A private PostgreSQL cluster, on a private socket, for when no database URL is given.

Every command that uses it holds a shared lock, and the last to leave stops it.
"""

import fcntl
import hashlib
import json
import os
import pwd
import secrets
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil
import psycopg

from engine.core.roles import ROLES
from engine.errors import Misconfigured
from portal.local import postgres_binaries

DATABASE = "turnledger"
_START_SECONDS = 600

# fsync, synchronous_commit and full_page_writes stay at their defaults: on.
_CONFIG = """
listen_addresses = ''
unix_socket_permissions = 0700
max_connections = 200
shared_buffers = {buffers}MB
work_mem = 32MB
max_wal_size = 4GB
checkpoint_timeout = 15min
random_page_cost = 1.1
autovacuum_naptime = 10s
timezone = 'UTC'
log_timezone = 'UTC'
log_checkpoints = off
log_parameter_max_length = 0
"""


class Cluster:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.data = home / "postgres"
        self._log = home / "postgres.log"
        self._passwords = home / "passwords.json"
        self._keep = home / "keep-running"
        # A socket's path must be short, which a home's need not be.
        name = hashlib.sha256(bytes(home)).hexdigest()[:16]
        self._sockets = Path(f"/tmp/turnledger-{os.geteuid()}-{name}")
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def exists(self) -> bool:
        return self.data.exists()

    def passwords(self) -> dict[str, str]:
        stored: dict[str, str] = json.loads(self._passwords.read_text())
        return stored

    def url(self, role: str, database: str = DATABASE) -> str:
        user = DATABASE if role == "owner" else f"{database}_{role}"
        place = f"host={quote(str(self._sockets))}&port=5432"
        return f"postgresql://{user}:{self.passwords()[role]}@/{database}?{place}"

    def urls(self) -> dict[str, str]:
        return {role: self.url(role) for role in (*ROLES, "owner")}

    @contextmanager
    def running(self) -> Iterator[None]:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.home / "users.lock", "w") as users:
            with self._turn():
                fcntl.flock(users, fcntl.LOCK_SH)
                self._ensure_started()
            try:
                yield
            finally:
                with self._turn(), suppress(BlockingIOError):
                    fcntl.flock(users, fcntl.LOCK_UN)
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if not self._keep.exists():
                        self._stop()
                    fcntl.flock(users, fcntl.LOCK_UN)

    def keep_running(self, keep: bool) -> None:
        """Whether the last command to leave lets the server run on."""
        if keep:
            self._keep.touch()
        else:
            self._keep.unlink(missing_ok=True)

    def revive(self) -> None:
        """Start the server again if it has died."""
        if self.server() is None:
            with self._turn():
                self._ensure_started()

    def server(self) -> psutil.Process | None:
        """The running postmaster. After a kill, its pid may be a zombie's or a stranger's."""
        if self._child is not None:
            self._child.poll()
        with suppress(OSError, ValueError, IndexError, psutil.Error):
            pid, _, started = (self.data / "postmaster.pid").read_text().splitlines()[:3]
            process = psutil.Process(int(pid))
            if process.status() != psutil.STATUS_ZOMBIE and process.name().startswith("post"):
                with suppress(psutil.AccessDenied):
                    return process if process.cwd() == str(self.data) else None
                return process if abs(process.create_time() - int(started)) < 60 else None
        return None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with open(self.home / "start.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _binaries(self) -> Path:
        installed = postgres_binaries.installed()
        if not installed:
            raise Misconfigured(
                "PostgreSQL 15 or later is not installed: install it (apt install postgresql, or "
                "brew install postgresql@17), or set TURNLEDGER_DATABASE_URL"
            )
        if not self.exists:
            return installed[max(installed)]
        needed = int((self.data / "PG_VERSION").read_text())
        if needed not in installed:
            raise Misconfigured(
                f"the data in {self.data} was made by PostgreSQL {needed}, but this machine now "
                f"has {max(installed)}. Nothing is lost. Install PostgreSQL {needed} beside it; "
                "then, to move on, run `turnledger backup FILE`, set TURNLEDGER_HOME to a new "
                "folder and run `turnledger restore FILE`"
            )
        return installed[needed]

    def _account(self) -> pwd.struct_passwd:
        """PostgreSQL refuses to run as root."""
        if os.geteuid() != 0:
            return pwd.getpwuid(os.geteuid())
        with suppress(KeyError):
            return pwd.getpwnam("postgres")
        return pwd.getpwnam("nobody")

    def _own_folder(self, folder: Path) -> None:
        uid, gid = os.geteuid(), os.getegid()
        if uid == 0:
            uid, gid = self._account()[2:4]
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            os.chown(folder, uid, gid)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != uid or found.st_mode & 0o077:
            raise Misconfigured(f"{folder} must be a folder that only user {uid} can open")

    def _spawn(
        self, program: Path, folder: Path, *args: str, **options: Any
    ) -> subprocess.Popen[bytes]:
        descriptor = os.open(folder, os.O_RDONLY)
        place = str(folder)
        if os.geteuid() == 0:
            account = self._account()
            options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            if sys.platform == "linux":
                # Root's folders are closed to that account; an open descriptor leads past them.
                place, options["pass_fds"] = f"/proc/self/fd/{descriptor}", [descriptor]
        try:
            with open(self._log, "ab") as log:
                return subprocess.Popen(
                    [program, "-D", place, *args],
                    cwd="/",
                    env={"PATH": os.defpath, "LC_ALL": "C"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **options,
                )
        finally:
            os.close(descriptor)

    def _create(self, binaries: Path) -> None:
        # Built aside and renamed, so that an interrupted start leaves no half-made cluster.
        draft = self.home / "postgres.new"
        shutil.rmtree(draft, ignore_errors=True)
        self._own_folder(draft)
        passwords = {role: secrets.token_urlsafe(24) for role in (*ROLES, "owner")}
        with open(self._passwords, "w", opener=lambda p, f: os.open(p, f, 0o600)) as file:
            json.dump(passwords, file)
            file.flush()
            os.fsync(file.fileno())
        secret = self._sockets / "password"
        secret.write_text(passwords["owner"])
        secret.chmod(0o644)
        options = ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--data-checksums"]
        initdb = self._spawn(
            binaries / "initdb", draft, "-U", DATABASE, f"--pwfile={secret}", *options
        )
        failed = initdb.wait()
        secret.unlink()
        if failed:
            raise self._failure("could not be created")
        with open(draft / "postgresql.conf", "a") as config:
            megabytes = psutil.virtual_memory().total >> 20
            config.write(_CONFIG.format(buffers=min(max(megabytes // 16, 128), 2048)))
        draft.rename(self.data)

    def _ensure_started(self) -> None:
        deadline, starts = time.monotonic() + _START_SECONDS, 0
        while time.monotonic() < deadline:
            if self.server() is None and (self._child is None or self._child.poll() is not None):
                # After a kill, the old server's children keep its memory for a moment.
                if (starts := starts + 1) > 20:
                    break
                time.sleep(0.25 if starts > 1 else 0)
                self._start()
            with suppress(psycopg.OperationalError):
                return self._ensure_database()
            time.sleep(0.02)
        raise self._failure("did not start")

    def _ensure_database(self) -> None:
        with psycopg.connect(self.url("owner", "postgres"), autocommit=True) as server:
            if not server.execute(
                "SELECT FROM pg_database WHERE datname = %s", [DATABASE]
            ).rowcount:
                server.execute(f"CREATE DATABASE {DATABASE}")

    def _start(self) -> None:
        binaries = self._binaries()
        self._own_folder(self._sockets)
        if not self.exists:
            self._create(binaries)
        for stale in (self.data / "postmaster.pid", self._sockets / ".s.PGSQL.5432.lock"):
            stale.unlink(missing_ok=True)
        self._child = self._spawn(
            binaries / "postgres", self.data, "-k", str(self._sockets), "-p", "5432"
        )

    def _stop(self) -> None:
        if server := self.server():
            server.send_signal(signal.SIGINT)
            deadline = time.monotonic() + _START_SECONDS
            while self.server() and time.monotonic() < deadline:
                time.sleep(0.01)
        with suppress(OSError):
            self._sockets.rmdir()

    def _failure(self, what: str) -> Misconfigured:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-5:])
        return Misconfigured(f"the private PostgreSQL cluster {what}; {self._log} ends:\n{tail}")
