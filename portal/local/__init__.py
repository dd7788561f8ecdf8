"""Trying turnledger on one machine: a private PostgreSQL cluster, and the demo."""
