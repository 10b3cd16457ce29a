"""Gather: selects slices along one dimension by index, as `numpy.take` does."""
