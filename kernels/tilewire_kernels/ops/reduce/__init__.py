"""Reduce: one or more ops over any set of dimensions, segmented reductions, and topk."""
