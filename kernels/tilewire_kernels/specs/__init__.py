"""Dtypes, layouts, views and operation specifications. Imports neither torch nor Triton."""
