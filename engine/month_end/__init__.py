"""Month end: what every wallet and receivable stood at when each UTC month ended."""
