import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.activations import TABLE
from tests.rewrite.compare import TOLERANCE, Block, Gated, assert_same, layer, net, on_routes, trained, twins
from tests.rewrite.freeze.models import image, needs_onednn, operators

pytestmark = on_routes("library", "auto")
ACTIVATIONS = [entry.module() for entry in TABLE.values() if entry.module] + [nn.GELU("tanh"), nn.Hardtanh(-2, 0.5)]


@needs_onednn
def test_a_repeated_call_neither_folds_nor_packs():
    model, x = fusedact.fuse(trained(Block()), freeze=True), image()
    assert "mkldnn::_reorder_convolution_weight" in operators(model, x)
    assert operators(model, x) == ["mkldnn::_convolution_pointwise"] * 2


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("convolution", [True, False])
@torch.no_grad()
def test_every_epilogue(convolution, activation, residual):
    def forward(self, x):
        z = self.norm(self.layer(x))
        return self.activation(z + x if residual else z)

    if convolution:
        parts, x = {"layer": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}, image()
    else:
        parts, x = {"layer": nn.Linear(128, 128), "norm": nn.BatchNorm1d(128)}, torch.randn(64, 128)
    fused, plain = twins(trained(net(forward, activation=activation, **parts)), freeze=True)
    assert len(assert_same(fused, plain, x * 3)) == 1


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("inputs", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 4, 9, 7), {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        ((2, 4, 9, 7), {"kernel_size": 3, "padding": "same", "groups": 4}),
        ((2, 4, 9, 7), {"kernel_size": 2, "padding": "same"}),
        ((2, 4, 9, 7), {"kernel_size": 1}),
        ((2, 4, 1, 1), {"kernel_size": 1}),
        ((0, 4, 9, 7), {"kernel_size": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_geometry_and_layout(weights, inputs, shape, options):
    model = trained(nn.Sequential(nn.Conv2d(4, 8, **options), nn.BatchNorm2d(8), nn.ReLU()))
    fused, plain = twins(model.to(memory_format=weights), freeze=True)
    x = torch.randn(shape).to(memory_format=inputs)
    actual, expected = fused(x), plain(x)
    assert_close(actual, expected, **TOLERANCE)
    assert actual.is_contiguous() == expected.is_contiguous()


@torch.inference_mode()
def test_many_input_sizes_in_inference_mode():
    fused, plain = twins(trained(Block()), freeze=True)
    for size in [*range(1, 8), 1]:
        assert len(assert_same(fused, plain, image(2, 4, size, 3))) == 2


@torch.no_grad()
def test_blocks():
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), Gated(128, 64))
    assert "gated_mlp" in assert_same(*twins(model.eval(), freeze=True), torch.randn(4, 16, 128))


@torch.no_grad()
def test_autocast_and_forced_routes_are_honoured():
    fused, plain = twins(trained(Block()), freeze=True)
    x = image()
    fused(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fused, plain, x.bfloat16(), tolerance={"rtol": 0.03, "atol": 0.03})
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        assert_same(fused, plain, x)
    assert [call.route for call in calls] == ["unfused"] * 2


@torch.no_grad()
def test_the_snapshot_is_retaken_for_new_weights():
    fused, other, x = fusedact.fuse(trained(Block()), freeze=True), trained(Block()), image()
    fused(x)
    fused.load_state_dict(other.state_dict())
    assert_same(fused, other, x)
    with fusedact.options(route="auto"):  # float64 has no fused route
        assert_same(fused.double(), other.double(), x.double())


@torch.no_grad()
def test_state_is_untouched_and_copies_are_frozen():
    fused, plain = twins(trained(Block()), freeze=True)
    fused(x := image())
    assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for second in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert len(assert_same(second, plain, x)) == 2
        assert "snapshot" in str(fusedact.explain(second))


def test_refuses_training():
    with pytest.raises(ValueError, match=r"is in training mode. Call model.eval\(\) first"):
        fusedact.fuse(layer(), freeze=True)
    fused, plain = twins(layer().eval(), freeze=True)
    output = fused(x := torch.randn(5, 8))
    assert_close(output, plain(x))
    with pytest.raises(RuntimeError, match=r"Cannot backpropagate .* freeze=True"):
        output.add_(1).sum().backward()
    with pytest.raises(RuntimeError, match=r"is in training mode, .* snapshot for inference"):
        fused.train()(x)
    assert assert_same(fusedact.fuse(fused), plain, x) == ["linear"]


def test_refuses_to_update_batch_norm_statistics():
    model = fusedact.fuse(nn.Sequential(trained(Block())).eval(), freeze=True)
    with torch.no_grad():
        expected = model(x := image())
        model[0].bn1.train()
        with pytest.raises(RuntimeError, match=r"0\.bn1 is in training mode"):
            model(x)
        assert_close(model.eval()(x), expected)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("size", [1, 3])
@torch.no_grad()
def test_a_volume_has_eagers_strides_whichever_kernel_eager_takes(batch, size):
    model = trained(nn.Sequential(nn.Conv3d(4, 8, size), nn.BatchNorm3d(8), nn.ReLU()))
    fused, plain = twins(model.to(memory_format=torch.channels_last_3d), freeze=True)
    x = torch.randn(batch, 4, 8, 16, 16).contiguous(memory_format=torch.channels_last_3d)
    for _ in range(2):
        assert_close(fused(x), plain(x), check_stride=True, **TOLERANCE)
