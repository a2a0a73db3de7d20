"""Vector kernels for a CPU: written as LLVM's IR, compiled by llvmlite, and run on PyTorch's threads."""
