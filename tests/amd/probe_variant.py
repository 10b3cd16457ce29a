"""Kept separate from the tests, because the compiler subprocess imports it."""

from tilewire_kernels.planning.variant import Variant


class Probe(Variant):
    """A variant of a kernel in `probes.py`."""

    module = "tests.amd.probes"

    @property
    def name(self):
        return self.kernel
