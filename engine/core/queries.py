"""Small pieces that many SQLAlchemy queries share."""

from collections.abc import Iterable

from sqlalchemy import ARRAY, ColumnElement, Integer, SQLColumnExpression, any_, literal


def among(column: SQLColumnExpression[int], keys: Iterable[int]) -> ColumnElement[bool]:
    """Like `in_`, for thousands of tenant keys: they travel as one parameter."""
    return column == any_(literal(list(keys), ARRAY(Integer)))
