"""Small pieces that many SQLAlchemy queries share."""

from collections.abc import Iterable

from sqlalchemy import ARRAY, ColumnElement, any_, literal
from sqlalchemy.orm import QueryableAttribute


def among[T](column: QueryableAttribute[T], values: Iterable[T]) -> ColumnElement[bool]:
    """Like `in_`, for thousands of values: they travel as one parameter."""
    return column == any_(literal(list(values), ARRAY(column.type)))
