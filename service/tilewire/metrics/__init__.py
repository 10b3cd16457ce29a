"""Prometheus metrics that every process of the service updates, and any HTTP process can export."""
