"""The kernel pack: every variant, compiled ahead of time, in one directory per architecture."""
