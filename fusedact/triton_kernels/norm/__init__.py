"""The norms' kernels and their launch plans."""
