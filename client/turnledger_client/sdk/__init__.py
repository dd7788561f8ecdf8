"""Meters provider SDKs at their HTTP client, through which all of their requests pass."""
