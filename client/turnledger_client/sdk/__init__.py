"""Metering for the official SDKs, at the point where they send HTTP requests."""
