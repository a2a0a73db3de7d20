"""The table of default rules: which vendor's kernel runs a product, and when a CPU takes the library route.

The first rule that applies decides. Where none does, PyTorch's own op runs, and a CPU leaves the call unfused. The
rules were fitted to a few machines, and `tune` overrides each of them.
"""

from __future__ import annotations

import math

import torch

from fusedact.backends.candidate import PYTORCH
from fusedact.backends.problem import VendorProblem
from fusedact.backends.vendor import mkl, onednn
from fusedact.backends.vendor.kernels import AS_MATMUL, CUBLASLT, CUDNN, ONEDNN, ONEDNN_FUSED
from fusedact.ops.base import Problem, Work
from fusedact.ops.rms_norm import RMSNorm
from fusedact.policy import vector_rules
from fusedact.policy.gpu_rules import H200, HOPPER_RULES
from fusedact.policy.rule import EPYC_AVX2, EPYC_AVX512, XEON, Evidence, KernelRule, Processor, RouteRule

_LARGEST_UNFOLDED = 20480  # elements of a batch of one. PyTorch gives larger ones to oneDNN


def _is_float32_matmul(product: VendorProblem) -> bool:
    return product.geometry is None and product.dtype == torch.float32


def _is_float32_linear(product: VendorProblem) -> bool:
    """Its weight lies as `nn.Linear`'s does."""
    return _is_float32_matmul(product) and product.weight.strides[1] == 1


def _is_large_16_bit_matmul(product: VendorProblem) -> bool:
    """PyTorch's default is oneDNN already, so the gain is that of the bias and the post-op inside the kernel."""
    return product.geometry is None and product.dtype != torch.float32 and product.multiply_adds >= 2**22


def _is_large_matmul(product: VendorProblem) -> bool:
    large = product.multiply_adds >= 2**22 and product.rows > 1 and min(product.weight.shape) >= 16
    return _is_float32_matmul(product) and large


def _is_large_in_every_dimension(product: VendorProblem) -> bool:
    """oneDNN copies a gradient's transposed operand, which only such a product repays."""
    return _is_float32_matmul(product) and min(product.rows, *product.weight.shape) >= 256


def _has_few_rows_for_intel(product: VendorProblem) -> bool:
    large = product.weight.numel >= 2**20 and product.multiply_adds >= 2**25
    return _is_float32_linear(product) and 8 <= product.rows <= 256 and large


def _has_few_rows_for_amd(product: VendorProblem) -> bool:
    large = product.weight.numel >= product.rows * 2**17 + 2**19
    return _is_float32_linear(product) and 1 < product.rows <= 64 and large


def _is_shallow(product: VendorProblem) -> bool:
    """After so shallow a product, the activation's own pass counts."""
    shallow = product.rows >= 4096 and 64 <= product.depth <= 128 <= product.out_features
    return _is_float32_matmul(product) and shallow and product.residual is None


def _eager_is_a_matmul(product: VendorProblem) -> bool:
    """PyTorch itself runs one small image as a matmul."""
    return product.input.shape[0] == 1 and product.input.numel <= _LARGEST_UNFOLDED


def _is_one_large_volume(product: VendorProblem) -> bool:
    """PyTorch leaves out the last axis when it asks whether one volume is small, and unfolds those that pass."""
    shape = product.input.shape
    if product.geometry is None or len(shape) != 5 or product.is_one_tap:
        return False
    return math.prod(shape[:-1]) <= _LARGEST_UNFOLDED and product.multiply_adds >= 2**26


def _has_few_pixels(product: VendorProblem) -> bool:
    """More pixels repay oneDNN's reordering of the weight, but later if the filter is shallow or needs a gradient."""
    if not _is_channels_last(product) or _eager_is_a_matmul(product):
        return False
    if product.training:  # the gain must also repay the Python of an autograd Function
        return product.rows <= 2048 and product.weight.numel >= 2**17
    return product.rows <= (2048 if product.depth <= 256 else 1024)


def _has_a_small_weight(product: VendorProblem) -> bool:
    """In NCHW, MKL packs the weight again for each image, where oneDNN reorders the images."""
    if _is_channels_last(product) or _eager_is_a_matmul(product):
        return False
    batch = product.input.shape[0]
    pixels = product.rows // batch
    if product.training:
        return product.weight.numel <= 128 * pixels and product.multiply_adds >= 2**24
    return batch == 1 or product.weight.numel <= 1024 * pixels


def _is_channels_last(product: VendorProblem) -> bool:
    return mkl.Matmuls.between(product.input, product.output).channels_last


def _is_convolution_with_post_op(product: VendorProblem) -> bool:
    return product.geometry is not None and product.activation.name not in onednn.RECTIFIERS


def _is_widening_convolution(product: VendorProblem) -> bool:
    """oneDNN's rectifiers need NaN ruled out first. For small factors, that costs less than a pass over the output."""
    factors = product.input.numel + product.weight.numel
    return product.geometry is not None and product.output.numel >= max(2**19, 3 * factors)


_WIDE_LAYERS = ("BERT 1024x768 to 3072", "ViT-L 512x1024 to 4096", "Linear 512x512 to 1024")
_FEW_ROWS = ("LLM 64x4096 to 16384", "Decoding 8x4096 to 4096")
_FEW_PIXELS = (
    "ResNet-50 1x1/1 256 to 1024 at 8x14x14 + skip, NHWC",
    "ResNet-50 1x1/1 2048 to 512 at 8x7x7, NHWC",
    "EfficientNet-B0 1x1/1 192 to 1152 at 8x7x7, NHWC",
)
_SMALL_WEIGHTS = (
    "ResNet-50 1x1/1 128 to 512 at 8x28x28 + skip, NCHW",
    "MobileNetV2 1x1/1 24 to 144 at 8x56x56, NCHW",
    "MobileNetV2 1x1/1 384 to 64 at 8x14x14 + skip, NCHW",
)
_WITH_MATMUL, _WITH_PYTORCH = f"fusedact, library, {AS_MATMUL}", f"fusedact, library, {PYTORCH}"

KERNEL_RULES = (
    KernelRule(
        (CUBLASLT,),
        lambda product: True,
        Evidence(H200, ("GPT-2 16384x768 to 3072",), "vendor_epilogue_us", "triton_us", dtype=torch.bfloat16),
    ),
    KernelRule(
        (CUDNN,),
        lambda product: True,
        Evidence(
            H200,
            ("ResNet-50 1x1/1 64 to 256 at 64x56x56 + skip, NHWC", "ResNet-50 3x3/1 128 to 128 at 64x28x28, NHWC"),
            "vendor_epilogue_us",
            "library_us",
            dtype=torch.bfloat16,
        ),
    ),
    KernelRule(
        (ONEDNN_FUSED, ONEDNN),
        _is_large_16_bit_matmul,
        Evidence(
            EPYC_AVX512,
            ("GPT-2 1024x768 to 3072", "ConvNeXt 12288x96 to 384", "NeRF 16384x256 to 256"),
            dtype=torch.bfloat16,
        ),
    ),
    KernelRule(
        (ONEDNN_FUSED, ONEDNN),
        _is_large_matmul,
        Evidence(EPYC_AVX512, (*_WIDE_LAYERS, *_FEW_ROWS)),
        Processor.AMD_AVX512,
        takes_route=True,
    ),
    KernelRule(
        (ONEDNN,),
        _is_large_in_every_dimension,
        Evidence(EPYC_AVX512, _WIDE_LAYERS, training=True),
        Processor.AMD_AVX512,
        forward=False,
        gradients=True,
    ),
    KernelRule(
        (ONEDNN_FUSED, ONEDNN),
        _has_few_rows_for_intel,
        Evidence(XEON, _FEW_ROWS),
        Processor.INTEL_AVX512,
        takes_route=True,
    ),
    KernelRule(
        (ONEDNN_FUSED,),
        _is_shallow,
        Evidence(XEON, ("ConvNeXt 12288x96 to 384",), rival="_addmm_activation"),
        Processor.INTEL_AVX512,
    ),
    KernelRule(
        (ONEDNN,),
        _has_few_rows_for_amd,
        Evidence(EPYC_AVX2, _FEW_ROWS),
        Processor.AMD_AVX2,
        takes_route=True,
    ),
    KernelRule(
        (AS_MATMUL,),
        lambda product: not product.training and _has_few_pixels(product),
        Evidence(EPYC_AVX2, _FEW_PIXELS, _WITH_MATMUL, _WITH_PYTORCH),
        Processor.AMD_AVX2,
        takes_route=True,
    ),
    KernelRule(
        (AS_MATMUL,),
        lambda product: product.training and _has_few_pixels(product),
        Evidence(EPYC_AVX2, _FEW_PIXELS, training=True),
        Processor.AMD_AVX2,
        gradients=True,
        takes_route=True,
    ),
    KernelRule(
        (AS_MATMUL,),
        lambda product: not product.training and _has_a_small_weight(product),
        Evidence(EPYC_AVX2, _SMALL_WEIGHTS, _WITH_MATMUL, _WITH_PYTORCH),
        Processor.AMD_AVX2,
        takes_route=True,
    ),
    KernelRule(
        (AS_MATMUL,),
        lambda product: product.training and _has_a_small_weight(product),
        Evidence(EPYC_AVX2, _SMALL_WEIGHTS, training=True),
        Processor.AMD_AVX2,
        gradients=True,
        takes_route=True,
    ),
    KernelRule(
        (ONEDNN,),
        _is_one_large_volume,
        Evidence(EPYC_AVX512, ("R3D conv3d 3/1 of 1x64x8x28x28 to 64",)),
        takes_route=True,
    ),
    KernelRule(
        (ONEDNN_FUSED,),
        _is_convolution_with_post_op,
        Evidence(
            XEON,
            (
                "EfficientNet-B0 1x1/1 24 to 144 at 8x56x56, NHWC",
                "EfficientNet-B0 3x3/1 depthwise 32 at 8x112x112, NHWC",
            ),
        ),
    ),
    KernelRule(
        (ONEDNN_FUSED,),
        _is_widening_convolution,
        Evidence(
            XEON, ("MobileNetV2 1x1/1 16 to 96 at 8x112x112, NHWC", "MobileNetV2 1x1/1 24 to 144 at 8x56x56, NHWC")
        ),
    ),
)

# In training, working in place saves only one allocation. It has to be one so large that glibc maps it afresh.
_FRESH_BYTES = 2**25

# Of a layer's result. An adapter's Function replaces a dozen of autograd's nodes, so it repays its Python early.
SMALLEST_ADAPTED_BYTES = 2**17


def avoided_ops(problem: Problem, work: Work) -> int:
    """The pointwise ops whose new tensor is avoided. One must make the result, and training may keep another's."""
    keeps_preactivation = problem.training and problem.activation.saves == "input"
    return work.tail_ops - (work.kind == "pointwise") - keeps_preactivation


def _keeps_less_cheaply(problem: Problem, work: Work) -> bool:
    """A block's Python must cost under 5%, and so must computing the activation again, which takes a width of 512."""
    if isinstance(problem.op, RMSNorm):  # PyTorch has no kernel for it, and runs more ops than we do
        return work.saves_memory
    if work.kind in ("norm", "loss"):  # its Python takes as long as PyTorch's kernels do on a few hundred KiB
        return problem.training and work.saves_memory and work.tail_bytes >= 2**21
    hidden_elements = work.tail_bytes / problem.dtype.itemsize
    affordable = work.flops >= max(5e8, 2048 * hidden_elements)
    return problem.training and work.saves_memory and (affordable or work.tail_bytes >= _FRESH_BYTES)


ROUTE_RULES = (
    RouteRule(
        "it keeps less for backward",
        _keeps_less_cheaply,
        Evidence(
            XEON, ("ViT-B 788x768, hidden 3072", "Llama 512x1024, hidden 2816"), training=True, measure="peak_bytes"
        ),
    ),
    RouteRule(
        "it does the work of several pointwise ops in fewer",
        lambda problem, work: not problem.training and avoided_ops(problem, work) >= 2,
        Evidence(
            XEON,
            ("ResNet-50 1x1/1 128 to 512 at 8x28x28 + skip, NHWC", "ResNet-50 1x1/1 512 to 2048 at 8x7x7 + skip, NHWC"),
        ),
    ),
    RouteRule(
        "it avoids 256 KiB or more of intermediate tensors",
        lambda problem, work: not problem.training and avoided_ops(problem, work) * work.tail_bytes >= 2**18,
        Evidence(XEON, ("NeRF 16384x256 to 256", "MobileNetV2 3x3/1 depthwise 384 at 8x14x14, NHWC")),
    ),
    RouteRule(
        "it avoids 32 MiB or more of intermediate tensors",
        lambda problem, work: problem.training and avoided_ops(problem, work) * work.tail_bytes >= _FRESH_BYTES,
        Evidence(XEON, ("NeRF 32768x64, hidden 256",), training=True),
    ),
)

EVIDENCE = [
    *(rule.evidence for rule in (*KERNEL_RULES, *vector_rules.KERNEL_RULES)),
    *(rule.evidence for rule in (*ROUTE_RULES, *vector_rules.ROUTE_RULES, *HOPPER_RULES)),
]
