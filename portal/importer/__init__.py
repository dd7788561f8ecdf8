"""Backfill: reads a file of turns and events and sends it through the ingest API."""
