"""A block of a pretrained ResNet-18 as two Triton launches, with BatchNorm and the skip connection in their epilogues.

Without a GPU the kernels run in Triton's interpreter. Needs timm: pip install ".[examples]"
"""

import contextlib

import timm
import torch

import fusedact


def conv_norm_relu(x, conv, norm, residual=None):
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias - norm.running_mean * scale
    return fusedact.conv2d(
        x, conv.weight, shift, conv.stride, conv.padding, scale=scale, residual=residual, activation="relu"
    )


@torch.no_grad()
def main() -> None:
    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    model.to("cuda" if gpu else "cpu", memory_format=torch.channels_last)
    image = torch.rand(1, 3, 96, 128).to(model.conv1.weight)
    x, block = model.maxpool(model.act1(model.bn1(model.conv1(image)))), model.layer1[0]

    world = contextlib.nullcontext() if gpu else fusedact.testing.interpreted()
    with world, fusedact.options(route="triton"), fusedact.record() as calls:
        y = conv_norm_relu(conv_norm_relu(x, block.conv1, block.bn1), block.conv2, block.bn2, residual=x)

    for call in calls:
        print(f"Route {call.route}: {call.reason}")
    torch.testing.assert_close(y, block(x), rtol=1e-4, atol=1e-4)
    print("fusedact matches PyTorch.")


if __name__ == "__main__":
    main()
