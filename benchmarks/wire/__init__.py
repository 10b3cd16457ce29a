"""End-to-end benchmarks of the service. docs/performance/wire.md has the commands and the results."""
