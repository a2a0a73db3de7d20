"""PyTorch's own ops, which finish an epilogue in place on any device."""
