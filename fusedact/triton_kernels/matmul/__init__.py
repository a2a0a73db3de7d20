"""The matmul kernels and their launch plans."""
