"""The base of every model, and the column types that they share."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

from sqlalchemy import BigInteger, DateTime, Dialect, Numeric, Text, TypeDecorator, func
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.orm import DeclarativeBase, mapped_column

from engine.money import Nanos


class _Exact(TypeDecorator[Decimal]):
    """A `numeric` that is a Decimal even when it is whole."""

    impl = Numeric
    cache_ok = True

    def process_result_value(self, value: Decimal | int | None, dialect: Dialect) -> Decimal | None:
        return None if value is None else Decimal(value)


BigInt = Annotated[int, mapped_column(BigInteger)]
Amount = Annotated[Nanos, mapped_column(BigInteger)]
# A sum of amounts can outgrow 64 bits.
Total = Annotated[Nanos, mapped_column(Numeric)]
# A moment that PostgreSQL fills in when the row is inserted.
Stamp = Annotated[datetime, mapped_column(server_default=func.now())]


class Base(DeclarativeBase):
    """`tenant_key` is always the column `tenant`: the number in `Tenant.key`."""

    type_annotation_map = {  # noqa: RUF012
        str: Text,
        datetime: DateTime(timezone=True),
        Decimal: _Exact,
        list[str]: ARRAY(Text),
        dict[str, Any]: JSONB(none_as_null=True),
        list[dict[str, Any]]: JSONB(none_as_null=True),
    }
