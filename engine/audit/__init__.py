"""Checking the books against themselves and against Stripe."""
