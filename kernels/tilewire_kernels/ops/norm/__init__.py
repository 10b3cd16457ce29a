"""Norm: RMS, layer and L2 normalization of the last dimension. Softmax and sample share its row tiling."""
