"""Turns the usage objects of providers and frameworks into counts. Nothing here knows a price."""
