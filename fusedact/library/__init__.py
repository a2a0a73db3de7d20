"""Vendor kernels inside PyTorch: the only package that calls their private ops."""
