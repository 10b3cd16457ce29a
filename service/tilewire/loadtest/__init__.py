"""The workloads with which `tilewire bench --url` times a running service."""
