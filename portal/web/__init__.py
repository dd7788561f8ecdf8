"""The pages. A view parses the request, calls an action or a query, and renders."""
