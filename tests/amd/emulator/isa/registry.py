"""Registers each module's instruction decoders by mnemonic pattern."""

import re


class DecoderRegistry:
    """A decorator for decoders. Each takes an instruction and its pattern's groups, and returns a step."""

    def __init__(self):
        self.entries = []

    def __call__(self, pattern):
        def register_decoder(decoder):
            self.entries.append((re.compile(pattern), decoder))
            return decoder

        return register_decoder


def match_any(names):
    return f"({'|'.join(names)})"


def sign_extend(bits, width):
    """Return the low `width` bits as a two's complement number."""
    half = 1 << width >> 1
    return (bits + half) % (1 << width) - half
