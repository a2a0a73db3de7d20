"""The dense and depthwise convolution kernels and their launch plans."""
