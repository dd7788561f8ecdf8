"""What only the schema owner does: create, migrate, back up and distribute the database."""
