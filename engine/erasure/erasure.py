"""One erasure: whom it is for, what their names become, and how rows are rewritten in batches."""

import hmac
import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote, quote_plus

from sqlalchemy import ColumnElement, delete, exists, inspect, select, tuple_
from sqlalchemy.dialects.postgresql import insert

from engine.core import pacing, sharding
from engine.core.database import Database, Tx
from engine.core.models.base import Base
from engine.core.models.books import Usage, UsageTag
from engine.core.models.erasures import UnfinishedErasure
from engine.core.models.tenants import Tenant
from engine.tenants import wallets

PSEUDONYM = re.compile(r"erased-[0-9a-f]{16}")
ROWS_AT_A_TIME = 200


@dataclass(slots=True)
class Erasure:
    """`user` is the one end user to forget, or None for everyone at the tenant."""

    database: Database
    tenant: Tenant
    user: str | None
    salt: bytes
    progress: Callable[[int], object]
    _private: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def begin(
        cls, database: Database, tenant: Tenant, user: str | None, progress: Callable[[int], object]
    ) -> Erasure:
        new = insert(UnfinishedErasure).values(tenant_key=tenant.key, salt=secrets.token_bytes(32))
        with database.transaction() as tx:
            tx.execute(new.on_conflict_do_nothing())
            salt = tx.get_one(UnfinishedErasure, tenant.key).salt
        return cls(database, tenant, user, salt, progress)

    def finish(self, tx: Tx) -> None:
        tx.execute(delete(UnfinishedErasure).where(UnfinishedErasure.tenant_key == self.tenant.key))

    def pseudonym(self, name: str) -> str:
        if PSEUDONYM.fullmatch(name):
            return name
        return f"erased-{hmac.new(self.salt, name.encode(), 'sha256').hexdigest()[:16]}"

    def covers(self, user: str | None) -> bool:
        return self.user is None or user == self.user

    def tag(self, tx: Tx, tag: str) -> str:
        """A tag that someone else's usage also has is the tenant's, and outlives one end user."""
        if self.user is not None and tag not in self._private:
            key = self.tenant.key
            whose = select(Usage.end_user).where(Usage.tenant_key == key, Usage.id == UsageTag.id)
            others = whose.scalar_subquery().is_distinct_from(self.user)
            shared = exists().where(UsageTag.tenant_key == key, UsageTag.tag == tag, others)
            self._private[tag] = not tx.scalar(select(shared))
        return self.pseudonym(tag) if self._private.get(tag, True) else tag

    def without(self, text: str, *names: str) -> str:
        """Prose, JSON or an address, less each name that stands there as a word of its own."""
        for name in names:
            spellings = {name, quote(name), quote(name, safe=""), quote_plus(name)}
            spellings |= {json.dumps(name, ensure_ascii=only)[1:-1] for only in (True, False)}
            longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
            word = rf"""(?<![^\s="'(<])(?:{longest_first})(?=[.:]?(?:$|[\s,;&"')>]))"""
            text = re.sub(word, self.pseudonym(name), text)
        return text

    @contextmanager
    def batch(self) -> Iterator[Tx]:
        """A short transaction that may rewrite names. A rest follows it if debits are busy."""
        with pacing.giving_way(self.database.transaction()) as tx:
            tx.plain.run("SET LOCAL turnledger.erasing = 'on'")
            sharding.route_to(tx, self.tenant.key)
            yield tx

    def rewrite[M: Base](
        self,
        model: type[M],
        which: ColumnElement[bool],
        change: Callable[[Tx, M], object],
        *,
        debits_use_it: bool = False,
    ) -> None:
        """Change each row. They are found with no lock, and then locked a batch at a time. Where
        debits use the table, the wallet is locked first, as they lock it, so none deadlocks."""
        columns = inspect(model).primary_key
        key, found = tuple_(*columns), select(*columns).where(which).order_by(*columns)
        page = found
        while True:
            with self.database.transaction(read_only=True) as tx:
                keys = [tuple(row) for row in tx.execute(page.limit(ROWS_AT_A_TIME))]
            if not keys:
                return
            with self.batch() as tx:
                if debits_use_it:
                    wallets.lock(tx, self.tenant.key)
                for row in tx.scalars(select(model).where(which, key.in_(keys)).with_for_update()):
                    change(tx, row)
            self.progress(len(keys))
            page = found.where(key > keys[-1])
