"""The kernel for the rows of a cross-entropy."""
