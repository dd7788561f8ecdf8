"""Email and the operator's webhooks."""
