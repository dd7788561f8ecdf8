"""Charging usage: the debit, and the guard that runs before a provider is called."""
