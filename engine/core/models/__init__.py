"""The engine's tables, one module for each domain. The portal declares its own beside its code.

A model names columns and keys. Indexes, checks, grants and row security are in the migrations,
and a test has Alembic compare the two.
"""
