"""Postpaid invoices: closing a month, and collecting what is due."""
