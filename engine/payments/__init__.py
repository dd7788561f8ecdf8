"""Stripe: top-ups, their reversals, and the collection of invoices."""
