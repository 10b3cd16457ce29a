"""The body formats and the server's HTTP connections. It imports neither FastAPI nor torch."""
