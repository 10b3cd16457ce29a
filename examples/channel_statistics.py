"""Computes the mean and variance of each channel over a stream of batches, with running sums in the service.

With mean 1000 and standard deviation 1, rounding errors in float32 sums of squares would exceed the variance. The
running sums are float64, and a reduction accumulates in the precision of its destination.

python examples/channel_statistics.py [URL]
"""

import sys

import numpy as np

import tilewire
from tilewire import Ref

REDUCE_OPS = ["sum", "sumsq"]


def compute_statistics(client, batches, channel_count):
    """Return each channel's mean and variance. Each batch is [images, channels, height, width]."""
    for name in REDUCE_OPS:
        client.put_zeros(name, [channel_count], "float64")
    value_count = 0
    for batch in batches:
        client.reduce(batch, REDUCE_OPS, dims=[0, 2, 3], out={name: Ref(name) for name in REDUCE_OPS}, mode="add")
        value_count += batch.size // channel_count
    sums, sums_of_squares = map(client.get_tensor, REDUCE_OPS)
    for name in REDUCE_OPS:
        client.delete_tensor(name)
    return sums / value_count, (sums_of_squares - sums**2 / value_count) / (value_count - 1)


def make_sample_batches():
    rng = np.random.default_rng(0)
    for image_count in rng.integers(1, 32, 20):
        yield 1000 + rng.standard_normal((image_count, 3, 64, 64), np.float32)


def main(*url):
    with tilewire.Client(*url, space="channel-statistics") as client:
        mean, variance = compute_statistics(client, make_sample_batches(), channel_count=3)
    print(f"mean {mean}\nvariance {variance}")


if __name__ == "__main__":
    main(*sys.argv[1:])
