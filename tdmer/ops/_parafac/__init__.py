"""CP decomposition of float tensors: the fit, its 8-bit codes, and batches made from them."""
