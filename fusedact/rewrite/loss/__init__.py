"""How a model comes to run its cross-entropy fused, whether or not its `forward` can be traced."""
