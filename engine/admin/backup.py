"""Backups: a zip of every table, copied from one snapshot.

It holds data only. Restoring builds the schema by migration, so a backup also moves between
servers, role names and PostgreSQL versions.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

import psycopg

from engine.admin import migrating, roles, schema
from engine.admin.owner import SCHEMA_LOCK, as_owner
from engine.core.database import Database, Tx, unavailable
from engine.errors import Conflict, Invalid

_MANIFEST = "turnledger.json"
_BLOCK_BYTES = 1 << 20


def _tables(tx: Tx) -> dict[str, str]:
    """Each table's columns, with every table after those that it refers to."""
    found = dict(
        tx.plain.tuples(
            """SELECT c.relname, string_agg(quote_ident(a.attname), ', ' ORDER BY a.attnum)
               FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
               WHERE c.relnamespace = 'public'::regnamespace AND c.relkind = 'r'
                 AND c.relname NOT IN ('alembic_version', 'schema_support')
                 AND c.relowner = (SELECT relowner FROM pg_class WHERE oid = 'wallets'::regclass)
                 AND a.attnum > 0 AND NOT a.attisdropped
                 AND a.attgenerated = ''
                 AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'e')
               GROUP BY c.relname"""
        )
    )
    order: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(found, ()))
    for table, parent in tx.plain.tuples(
        """SELECT conrelid::regclass::text, confrelid::regclass::text FROM pg_constraint
           WHERE contype = 'f' AND connamespace = 'public'::regnamespace"""
    ):
        order.add(table, parent)
    return {table: found[table] for table in order.static_order() if table in found}


@contextmanager
def _schema_held_still(owner_url: str) -> Iterator[None]:
    """`pin` and `migrate` then wait for the backup without asking for any table's lock. It has a
    connection of its own, because the backup's snapshot must be taken after it."""
    try:
        with psycopg.connect(owner_url, autocommit=True) as connection:
            connection.execute(f"SELECT pg_advisory_lock_shared({SCHEMA_LOCK})")
            yield
    except psycopg.OperationalError as error:
        raise unavailable(error) from error


def backup(owner_url: str, path: Path, progress: Callable[[int], object]) -> None:
    partial = path.with_name(path.name + ".partial")
    database = Database(owner_url, 1)
    try:
        with (
            _schema_held_still(owner_url),
            database.transaction(read_only=True, snapshot=True) as tx,
            open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        ):
            if (revision := schema.revision(tx)) is None:
                schema.check_current(tx)
            tx.plain.run("SET LOCAL enable_seqscan = on; SET LOCAL row_security = off")
            tx.plain.run("SET LOCAL DateStyle = ISO; SET LOCAL statement_timeout = 0")
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_MANIFEST, json.dumps({"revision": revision}))
                for table, names in _tables(tx).items():
                    _copy_out(tx, archive, table, names, progress)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise Invalid(f"{path} could not be written: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
        database.close()


def _copy_out(
    tx: Tx, archive: zipfile.ZipFile, table: str, names: str, progress: Callable[[int], object]
) -> None:
    statement = f"COPY {table} ({names}) TO STDOUT".encode()
    with (
        archive.open(table, "w", force_zip64=True) as member,
        tx.plain.connection.cursor().copy(statement) as rows,
    ):
        block = bytearray()
        for row in rows:
            block += row
            if len(block) >= _BLOCK_BYTES:
                progress(member.write(block))
                block.clear()
        member.write(block)


def restore(
    owner_url: str, passwords: Mapping[str, str], path: Path, progress: Callable[[int], object]
) -> None:
    """Into an empty database, in one transaction, then up to the present schema."""
    with as_owner(owner_url) as tx:
        load(tx, passwords, path, progress)
        before, after = migrating.upgrade(tx)
        if before != after:
            migrating.add_new_prices(tx)
        tx.plain.run("ANALYZE " + ", ".join(_tables(tx)))


def load(
    tx: Tx, passwords: Mapping[str, str], path: Path, progress: Callable[[int], object]
) -> None:
    """Build the schema that the backup was taken from, and fill it."""
    try:
        with zipfile.ZipFile(path) as archive:
            revision = json.loads(archive.read(_MANIFEST))["revision"]
            if schema.revision(tx) is not None:
                raise Conflict("this database is not empty; restore into a new one")
            if revision not in schema.known_revisions():
                raise Invalid(f"the backup's schema ({revision}) is newer: upgrade turnledger")
            roles.create(tx, passwords)
            migrating.migrate(tx, revision)
            tx.plain.run("SET CONSTRAINTS ALL IMMEDIATE")
            for table, names in _tables(tx).items():
                statement = f"COPY {table} ({names}) FROM STDIN".encode()
                # A trigger may look in a table that is filled later. Checks and keys stay on.
                tx.plain.run(f"ALTER TABLE {table} DISABLE TRIGGER USER")
                with (
                    archive.open(table) as member,
                    tx.plain.connection.cursor().copy(statement) as copy,
                ):
                    while block := member.read(_BLOCK_BYTES):
                        copy.write(block)
                        progress(len(block))
                tx.plain.run(f"ALTER TABLE {table} ENABLE TRIGGER USER")
            for table, column, sequence in tx.plain.tuples(
                """SELECT d.refobjid::regclass::text, a.attname, d.objid::regclass::text
                   FROM pg_depend d JOIN pg_class s ON s.oid = d.objid AND s.relkind = 'S'
                   JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                   WHERE d.refobjid::regclass::text = ANY (%s)""",
                [list(_tables(tx))],
            ):
                tx.plain.run(f"SELECT setval(%s, max({column})) FROM {table}", [sequence])
            tx.plain.run("SELECT enforce_markup()")
    except (zipfile.BadZipFile, KeyError, zlib.error) as error:
        raise Invalid(f"{path} is not a whole turnledger backup: {error}") from None
