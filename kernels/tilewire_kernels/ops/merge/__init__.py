"""Merge: combines attention over several shards of the keys, weighted by their log-sum-exp."""
