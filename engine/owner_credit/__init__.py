"""The credit that only the schema owner can start: opening balances and corrections."""
