"""Small pieces that many SQLAlchemy queries share."""

from collections.abc import Iterable
from functools import cache, cached_property
from typing import cast

import msgspec
from sqlalchemy import ARRAY, ColumnElement, Insert, Select, any_, inspect, literal
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.orm import QueryableAttribute

from engine.core.database import Tx
from engine.core.models.base import Base

_DIALECT = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]


def among[T](column: QueryableAttribute[T], values: Iterable[T]) -> ColumnElement[bool]:
    """Like `in_`, for thousands of values: they travel as one parameter."""
    return column == any_(literal(list(values), ARRAY(column.type)))


class Prepared[*Columns]:
    """A look-up by key that most pages make. SQLAlchemy writes it once and PostgreSQL keeps its
    plan, where otherwise each would take longer than the look-up itself. The query names columns,
    not models, and its values are `bindparam`s.

    Only for a query that one index plainly serves. A plan made without the values may read all of
    a tenant's rollups for one end user's."""

    def __init__(self, query: Select[*Columns] | Insert) -> None:
        self._query = query

    @cached_property
    def _compiled(self) -> tuple[str, dict[str, object]]:
        compiled = self._query.compile(dialect=_DIALECT)
        return str(compiled), dict(compiled.params)

    def run(self, tx: Tx, **values: object) -> list[tuple[*Columns]]:
        sql, constants = self._compiled
        return tx.plain.tuples(sql, constants | values, hot=True)


def read_only[M: Base](tx: Tx, query: Select[M], *left_out: str) -> list[M]:
    """A long list's rows, with the model's attributes and properties but outside the session, whose
    bookkeeping would take several times as long as the query."""
    entity = query.column_descriptions[0]["entity"]
    light = _light(inspect(entity).mapper.class_, left_out)
    columns = (getattr(entity, name) for name in light.__struct_fields__)
    rows = tx.execute(query.with_only_columns(*columns, maintain_column_froms=True))
    return cast(list[M], [light(*row) for row in rows.all()])


@cache
def _light(model: type[Base], left_out: tuple[str, ...]) -> type[msgspec.Struct]:
    names = [each.key for each in inspect(model).column_attrs if each.key not in left_out]
    properties = {name: each for name, each in vars(model).items() if isinstance(each, property)}
    return msgspec.defstruct(model.__name__, names, namespace=properties, frozen=True, gc=False)
