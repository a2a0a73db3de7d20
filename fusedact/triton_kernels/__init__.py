"""Triton kernels and their launch plans. They import torch, Triton and each other, and nothing else."""
