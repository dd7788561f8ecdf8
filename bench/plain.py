"""The first reference: the same protocol as one would first write it, with the ORM and one
transaction a request. Granian serves it, as it does the product."""

import hashlib
import math
import os
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import psycopg
from flask import Flask, abort, request
from sqlalchemy import BigInteger, Engine, ForeignKey, UniqueConstraint, create_engine, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

MARKUP = Decimal("1.25")
KEY = "plain"


class Base(DeclarativeBase):
    type_annotation_map = {int: BigInteger}  # noqa: RUF012


class Key(Base):
    __tablename__ = "api_keys"
    digest: Mapped[str] = mapped_column(primary_key=True)


class Price(Base):
    __tablename__ = "prices"
    provider: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    input: Mapped[int]
    output: Mapped[int]


class Wallet(Base):
    __tablename__ = "wallets"
    tenant: Mapped[str] = mapped_column(primary_key=True)
    balance: Mapped[int]
    last_seq: Mapped[int]


class Usage(Base):
    __tablename__ = "usage_events"
    __table_args__ = (UniqueConstraint("tenant", "event_id"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey("wallets.tenant"))
    event_id: Mapped[str]
    model: Mapped[str]
    input: Mapped[int]
    output: Mapped[int]
    cost: Mapped[int]
    charge: Mapped[int]
    occurred_at: Mapped[datetime]
    entry_id: Mapped[int | None]


class Entry(Base):
    __tablename__ = "ledger_entries"
    __table_args__ = (UniqueConstraint("tenant", "seq"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(ForeignKey("wallets.tenant"))
    seq: Mapped[int]
    amount: Mapped[int]
    balance_after: Mapped[int]
    usage_id: Mapped[int] = mapped_column(ForeignKey("usage_events.id"))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _connect(url: str) -> Engine:
    return create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url), pool_size=8)


def prepare(url: str, wallets: int) -> None:
    Base.metadata.create_all(engine := _connect(url))
    with Session(engine) as session, session.begin():
        session.add(Key(digest=_digest(KEY)))
        session.add(Price(provider="openai", model="gpt-4o", input=2500, output=10_000))
        session.add_all(Wallet(tenant=f"w{n}", balance=10**15, last_seq=0) for n in range(wallets))
    engine.dispose()


def create_app() -> Flask:
    app, engine = Flask(__name__), _connect(os.environ["PLAIN_DATABASE_URL"])

    @app.get("/healthz")
    def ready() -> str:
        return "ready"

    @app.post("/v1/turns")
    def debit() -> tuple[dict[str, Any], int]:
        turn = request.get_json()
        with Session(engine) as session, session.begin():
            if session.get(Key, _digest(request.headers["Authorization"][7:])) is None:
                abort(401)
            price = session.get(Price, (turn["provider"], turn["model"])) or abort(422)
            cost = turn["tokens"]["input"] * price.input + turn["tokens"]["output"] * price.output
            charge = math.ceil(cost * MARKUP)
            wallet = session.get(Wallet, turn["tenant"], with_for_update=True) or abort(404)
            names = {"tenant": wallet.tenant, "event_id": turn["event_id"]}
            row = names | turn["tokens"] | {"model": price.model, "cost": cost, "charge": charge}
            usage = session.scalar(
                insert(Usage)
                .values(occurred_at=datetime.now(UTC), **row)
                .on_conflict_do_nothing()
                .returning(Usage)
            )
            if usage is None:
                first = session.scalars(select(Usage).filter_by(**names)).one()
                return {"billed": False, "duplicate": True, "usage_id": first.id}, 200
            if wallet.balance < charge:
                abort(402)
            wallet.balance -= charge
            wallet.last_seq += 1
            entry = Entry(
                tenant=wallet.tenant,
                seq=wallet.last_seq,
                amount=-charge,
                balance_after=wallet.balance,
                usage_id=usage.id,
            )
            session.add(entry)
            session.flush()
            usage.entry_id = entry.id
            return {"billed": True, "usage_id": usage.id, "balance": wallet.balance}, 201

    return app
