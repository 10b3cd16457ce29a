"""The state that a worker keeps between requests: resident tensors and paged KV caches."""
