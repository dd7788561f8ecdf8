"""Backups: a zip of every table, copied from one snapshot.

It holds data only. Restoring builds the schema by migration, so a backup also moves between
servers, role names and PostgreSQL versions.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from graphlib import TopologicalSorter
from pathlib import Path

from engine.admin import schema
from engine.core.database import Database, Tx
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
                 AND c.relname <> 'alembic_version' AND a.attnum > 0 AND NOT a.attisdropped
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


def backup(owner_url: str, path: Path, progress: Callable[[int], object]) -> None:
    partial = path.with_name(path.name + ".partial")
    database = Database(owner_url, 1)
    try:
        with (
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
    try:
        with zipfile.ZipFile(path) as archive, schema.as_owner(owner_url) as owner:
            tx, revision = owner.tx, json.loads(archive.read(_MANIFEST))["revision"]
            if schema.revision(tx) is not None:
                raise Conflict("this database is not empty; restore into a new one")
            if revision not in schema.known_revisions():
                raise Invalid(f"the backup's schema ({revision}) is newer: upgrade turnledger")
            owner.create_roles(passwords)
            owner.migrate(revision)
            tx.plain.run("SET CONSTRAINTS ALL IMMEDIATE")
            for table, names in _tables(tx).items():
                statement = f"COPY {table} ({names}) FROM STDIN".encode()
                with (
                    archive.open(table) as member,
                    tx.plain.connection.cursor().copy(statement) as copy,
                ):
                    while block := member.read(_BLOCK_BYTES):
                        copy.write(block)
                        progress(len(block))
            for table, column, sequence in tx.plain.tuples(
                """SELECT d.refobjid::regclass::text, a.attname, d.objid::regclass::text
                   FROM pg_depend d JOIN pg_class s ON s.oid = d.objid AND s.relkind = 'S'
                   JOIN pg_attribute a ON a.attrelid = d.refobjid AND a.attnum = d.refobjsubid
                   WHERE s.relnamespace = 'public'::regnamespace"""
            ):
                tx.plain.run(f"SELECT setval(%s, max({column})) FROM {table}", [sequence])
            tx.plain.run("SELECT enforce_markup()")
            owner.migrate()
            tx.plain.run("ANALYZE " + ", ".join(_tables(tx)))
    except (zipfile.BadZipFile, KeyError, zlib.error) as error:
        raise Invalid(f"{path} is not a whole turnledger backup: {error}") from None
