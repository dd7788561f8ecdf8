"""The way to Stripe, which top-ups and invoices share."""
