"""The processes that serve HTTP, with their logs and metrics."""
