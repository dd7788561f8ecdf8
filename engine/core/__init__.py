"""What every domain stands on: the database, its tables, ids, periods and paging."""
