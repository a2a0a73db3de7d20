"""Our Triton kernels: whole layers, blocks and norms, and one pass after a vendor's product."""
