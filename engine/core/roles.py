"""The three database roles that the service connects as."""

ROLES = ("portal", "ingest", "payments")


def role_name(database: str, role: str) -> str:
    """Roles belong to the whole server, so each database has its own three."""
    return f"{database}_{role}"
