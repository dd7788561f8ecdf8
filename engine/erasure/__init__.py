"""Replacing names in the books with pseudonyms, as the schema owner, while debits go on."""
