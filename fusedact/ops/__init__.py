"""The op families: each one's checks, its PyTorch reference, its forward on each route, and its own gradients."""
