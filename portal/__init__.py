"""The web portal, the HTTP API, the command line and the background worker."""
