"""Which chains are found, and that each computes what it replaced."""

import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from fusedact.activations import TABLE
from fusedact.policy.options import STATE
from tests.rewrite.compare import (
    Block,
    Gated,
    Transposed,
    assert_same,
    bare_1x1,
    layer,
    mlp,
    net,
    on_routes,
    patterns,
    reasons,
    trained,
    twins,
)

pytestmark = [pytest.mark.filterwarnings("ignore:fuse found nothing"), on_routes("library", "triton")]


def check(model, expected, *inputs):
    fused, plain = twins(trained(model))
    assert patterns(fused) == expected
    assert len(assert_same(fused, plain, *(inputs or [torch.randn(5, 8) * 3]))) == len(expected)


def after_linear(function):
    return net(lambda self, x: function(self.fc(x)), fc=nn.Linear(8, 8))


@pytest.mark.parametrize("name", [name for name, entry in TABLE.items() if entry.module and name != "linear"])
def test_every_activation_module(name):
    check(layer(TABLE[name].module()), [f"linear + {fusedact.activation(name)}"])


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nn.LeakyReLU(0.2), "leaky_relu(negative_slope=0.2)"),
        (nn.LeakyReLU(0.2, inplace=True), "leaky_relu(negative_slope=0.2)"),
        (nn.ELU(0.5), "elu(alpha=0.5)"),
        (nn.Hardtanh(-2, 3), "hardtanh(min_val=-2, max_val=3)"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Softplus(2, 1), "softplus(beta=2, threshold=1)"),
    ],
)
def test_parameters_are_kept(module, expected):
    check(layer(module), [f"linear + {expected}"])


def relu_as_a_statement(z):
    z.relu_()
    return z


SPELLINGS = [
    ("relu", torch.relu),
    ("relu", relu_as_a_statement),
    ("atan", lambda z: z.arctan()),
    ("sigmoid", torch.special.expit),
    ("gelu", lambda z: z * 0.5 * (1.0 + torch.erf(z / math.sqrt(2.0)))),
    ("gelu_tanh", lambda z: 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * torch.pow(z, 3.0))))),
    ("gelu_tanh", lambda z: 0.5 * z * (1.0 + torch.tanh(z * 0.7978845608 * (1.0 + 0.044715 * z * z)))),
    ("quick_gelu", lambda z: z * torch.sigmoid(1.702 * z)),
    ("silu", lambda z: z.sigmoid() * z),
    ("mish", lambda z: z.mul(F.softplus(z).tanh())),
    ("hardswish", lambda z: z * F.relu6(z + 3.0).div(6.0)),
    ("hardsigmoid", lambda z: F.relu6(z + 3) / 6),
    ("relu_squared", lambda z: torch.square(F.relu(z))),
    ("relu_squared", lambda z: F.relu(z) ** 2),
    ("expression(gelu, clamp_min, clamp_max)", lambda z: torch.clip(F.gelu(z), -10, 1)),
]


@pytest.mark.parametrize(("name", "function"), SPELLINGS)
def test_spellings(name, function):
    check(after_linear(function), [f"linear + {name}"])


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z + (F.relu(z) - z).detach(),
        lambda z: z * torch.sigmoid(1.7 * z),
        lambda z: 0.5 * z * (1 + torch.tanh(0.8 * (z + 0.044715 * z**3))),
        lambda z: F.relu(z) + z - z,
        lambda z: z.clamp(min=0),
    ],
)
def test_look_alikes_are_no_built_ins(function):
    (pattern,) = patterns(after_linear(function))
    assert pattern.startswith("linear + expression(")
    check(after_linear(function), [pattern])


@pytest.mark.parametrize("function", [lambda z: torch.round(z, decimals=1), lambda z: F.softmax(z, -1)])
def test_look_alikes_are_left_alone(function):
    check(after_linear(function), [])


def test_a_second_reader_stops_the_chain():
    model = after_linear(lambda z: (F.relu(z), z))
    check(model, [])
    assert "also read elsewhere" in reasons(model)["fc"]


def test_reading_a_shape_is_no_second_use():
    def function(z):
        rows, _ = z.shape
        return F.relu(z).view(rows, -1, z.size(1) // 2)

    check(after_linear(function), ["linear + relu"])


def test_shape_is_that_of_the_value_before_it_was_edited():
    def function(z):
        y = F.gelu(z)
        y.t_()
        return y.reshape(z.shape)

    check(after_linear(function), ["linear + gelu"])


def test_shape_of_a_value_that_an_in_place_sum_returns():
    def forward(self, x):
        z = y = self.fc(x)
        y += x
        y.t_()
        return y.reshape(z.shape)

    with torch.no_grad():
        check(net(forward, fc=nn.Linear(8, 8)), [])


def test_shared_activation_is_rewritten_at_each_call():
    block = Block()
    relu = block.relu
    check(block, ["conv2d + batch_norm + relu", "conv2d + batch_norm + residual + relu"], torch.randn(2, 4, 5, 6))
    assert block.relu is relu and type(relu) is nn.ReLU


def test_training_batch_norm_is_decided_at_call_time():
    fused, plain = twins(trained(Block()).train())
    x = torch.randn(2, 4, 5, 6)
    for training, ops in [(True, ["batch_norm", *bare_1x1(), "batch_norm"]), (False, ["conv2d"] * 2)] * 2:
        assert assert_same(fused.train(training), plain.train(training), x) == ops


def test_batch_norm_without_running_statistics_is_not_folded():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False), nn.ReLU())
    check(model, ["batch_norm + relu"])


@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_after_linear(affine):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=affine), nn.ReLU())
    check(model, ["linear + batch_norm + relu"])


@pytest.mark.parametrize("follower", [nn.BatchNorm1d(8), nn.PReLU(8)])
def test_dimension_1_is_not_the_last_axis(follower):
    nn.init.normal_(follower.weight)
    fused, plain = twins(trained(layer(follower)))
    assert assert_same(fused, plain, torch.randn(3, 8)) == ["linear"]
    assert assert_same(fused, plain, torch.randn(3, 8, 8)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"groups": 4},
    ],
)
def test_convolution_arguments(options):
    model = nn.Sequential(nn.Conv2d(4, 8, (3, 5), **options), nn.BatchNorm2d(8), nn.PReLU(8))
    check(model, ["conv2d + batch_norm + prelu"], torch.randn(2, 4, 9, 11))


def test_functional_calls():
    def forward(self, x):
        x = torch.tanh(F.linear(x, self.first, bias=self.bias))
        return torch.relu(x @ self.second + self.bias)

    first, second, bias = (nn.Parameter(torch.randn(shape)) for shape in [(8, 8), (8, 8), (8,)])
    check(net(forward, first=first, second=second, bias=bias), ["linear + tanh", "matmul + residual + relu"])


def test_transposed_weights():
    check(nn.Sequential(Transposed(8, 6), nn.GELU(), Transposed(6, 4)), ["mlp[gelu]"], torch.randn(2, 3, 8))


def test_product_with_a_transposed_weight():
    def falcon(inputs, outputs, bias):
        def forward(self, x):
            z = x @ self.weight.T
            return z if self.bias is None else z + self.bias

        layer = nn.Linear(inputs, outputs, bias)
        return net(forward, weight=layer.weight, bias=layer.bias)

    check(nn.Sequential(falcon(8, 6, False), nn.GELU(), falcon(6, 4, False)), ["mlp[gelu]"], torch.randn(2, 3, 8))
    check(nn.Sequential(falcon(8, 6, True), nn.GELU()), ["linear + residual + gelu"])


def test_blocks():
    check(mlp(), ["mlp[gelu]"])
    check(Gated(), ["gated_mlp[silu]"])
    check(net(lambda self, x: x + self.block(x), block=mlp()), ["mlp[gelu] + residual"])
    check(net(lambda self, x: self.block(x) + x, block=Gated()), ["gated_mlp[silu] + residual"])


def test_a_block_never_costs_a_layer_its_activation():
    check(nn.Sequential(*layer(), *layer(), nn.Linear(8, 2)), ["linear + relu", "mlp[relu]"])


def test_chains_inside_a_child_that_another_chain_crosses():
    inner = nn.Sequential(*layer(), layer(nn.Tanh()), nn.LayerNorm(8), nn.Linear(8, 8))
    check(net(lambda self, x: self.inner(x) + x, inner=inner), ["linear + relu", "linear + tanh", "linear + residual"])


def test_packed_gate_and_up():
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return up * F.gelu(gate)

    check(net(forward, both=nn.Linear(8, 12)), ["gated_activation[gelu]"])


def test_dropout_splits_a_block_only_while_it_drops():
    fused, plain = twins(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 8)))
    assert assert_same(fused, plain, torch.randn(5, 8)) == ["linear"]
    assert assert_same(fused.eval(), plain.eval(), torch.randn(5, 8)) == ["mlp"]


def test_block_in_a_method_of_an_untraceable_module():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.intermediate, self.output = layer(nn.GELU()), nn.Sequential(nn.Linear(8, 8))

        def forward(self, x):
            return self.feed_forward(x) if x.sum() != 0 else x

        def feed_forward(self, x):
            return self.output(self.intermediate(x)) + x

    check(Layer(), ["mlp[gelu] + residual"])


@pytest.mark.parametrize(
    ("residual", "calls"),
    [
        (torch.randn(2, 4, 4, 4), 1),
        (torch.randn(4, 1, 1), 1),
        (torch.randn(4), 1),  # eager aligns it with the width
        (torch.randn(3, 2, 4, 4, 4), 0),
        (torch.tensor(2.0, dtype=torch.float64), 0),
        (2.0, 0),
    ],
)
def test_residuals_broadcast_as_in_eager(residual, calls):
    fused, plain = twins(net(lambda self, x, r: F.relu(self.conv(x) + r), conv=nn.Conv2d(4, 4, 1)))
    assert len(assert_same(fused, plain, torch.randn(2, 4, 4, 4), residual)) == calls


def test_sum_keeps_the_layout_of_its_first_operand():
    fused, plain = twins(net(lambda self, x, r: (r + self.fc(x)).t().view(-1), fc=nn.Linear(8, 8)))
    assert assert_same(fused, plain, torch.randn(5, 8), torch.randn(8, 5).t()) == []


@pytest.mark.parametrize(
    ("residual", "is_fused"), [(torch.randn(5, 16)[:, ::2], True), (torch.randn(8, 5).t(), False)], ids=["gaps", "t"]
)
def test_a_block_leaves_a_sum_whose_layout_would_cost_a_copy(residual, is_fused, x):
    fused, plain = twins(net(lambda self, x, r: r + self.block(x), block=mlp()))
    with fusedact.record() as calls:
        assert fused(x, residual).stride() == plain(x, residual).stride()
    assert [(call.op, "residual" in call.problem.operands) for call in calls] == [("mlp", is_fused)]


def test_sum_written_into_the_input_is_left():
    def forward(self, x, total):
        total += self.fc(x)
        return F.relu(total)

    model = fusedact.fuse(net(forward, fc=nn.Linear(8, 8)))
    x, total = torch.randn(5, 8), torch.zeros(5, 8)
    model(x, total)
    torch.testing.assert_close(total, model.fc(x))


def test_nothing_moves_across_a_write_to_its_input():
    def forward(self, x):
        z = self.fc(x)
        return F.relu(z + x.mul_(2))

    with torch.no_grad():
        check(net(forward, fc=nn.Linear(8, 8)), [])


@pytest.mark.parametrize("activation", [nn.ELU(), nn.LeakyReLU(), nn.SELU(), nn.ReLU6(), nn.ReLU6(inplace=True)])
def test_output_may_be_edited_where_eager_allows_it(activation):
    def forward(self, x):
        y = self.inner(x)
        y += 1
        return y

    check(net(forward, inner=layer(activation)), [f"linear + {fusedact.activations.resolve(activation)}"])


def test_output_may_be_edited_after_a_frozen_layer_has_read_it():
    def forward(self, x):
        y = F.elu(self.first(x))
        return F.linear(y, self.weight), y.add_(1)

    frozen = nn.Parameter(torch.randn(8, 8), requires_grad=False)  # so that the second layer does not save y
    check(net(forward, first=nn.Linear(8, 8), weight=frozen), ["linear + elu(alpha=1)"])


def test_nan_survives():
    fused, plain = twins(trained(Block()))
    x = torch.randn(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    x[0, 0, 0, 0] = math.nan
    with torch.no_grad():
        torch.testing.assert_close(fused(x), plain(x), equal_nan=True)


@pytest.mark.parametrize("shape", [(4, 5, 6), (2, 3, 5, 6)])
def test_bad_input_raises_what_it_did(shape):
    fused, plain = twins(trained(Block()))
    with pytest.raises((ValueError, RuntimeError)) as expected:
        plain(torch.randn(shape))
    with pytest.raises(expected.type) as actual:
        fused(torch.randn(shape))
    assert str(actual.value) == str(expected.value)


def test_a_misspelt_route_is_an_error(monkeypatch, x):
    monkeypatch.setattr(STATE, "route", "Triton")  # as FUSEDACT_ROUTE sets it
    with pytest.raises(ValueError, match=r"FUSEDACT_ROUTE must be .* got 'Triton'"):
        fusedact.fuse(layer())(x)


@pytest.mark.parametrize("error", [ValueError, TypeError])
def test_a_fault_in_an_op_is_not_taken_for_a_refusal(monkeypatch, error, x):
    monkeypatch.setattr("fusedact.rewrite.patterns.steps.dispatch", Mock(side_effect=error("a fault")))
    with pytest.raises(error, match="a fault"):
        fusedact.fuse(layer())(x)


def test_hidden_value_that_is_also_a_weight():
    def gram(z):
        hidden = F.relu(z)
        return F.linear(hidden, hidden)

    check(after_linear(gram), ["linear + relu"])


def test_hidden_value_that_is_also_the_residual():
    def forward(self, x):
        up = self.up(x)
        return self.down(F.silu(self.gate(x)) * up) + up

    layers = {name: nn.Linear(8, 8) for name in ("gate", "up", "down")}
    check(net(forward, **layers), ["gated_activation[silu]", "linear + residual"])


def test_rank_of_a_sum_is_not_the_inputs():
    def forward(self, x, residual):
        z = self.fc(x) + residual
        return F.relu(z) * z.dim()

    assert_same(*twins(net(forward, fc=nn.Linear(8, 8))), torch.randn(5, 8), torch.randn(2, 5, 8))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 5, 6), (1, 4, 5, 6), (2, 4, 1, 6), (2, 4, 1, 1)])
def test_broadcast_first_operand_sets_the_layout(shape, channels_last, freeze):
    model = net(lambda self, x, r: F.relu(r + self.conv(x)), conv=nn.Conv2d(4, 4, 3, padding=1))
    fused, plain = twins(model.eval(), freeze=freeze)
    formats = [torch.contiguous_format, torch.channels_last][:: -1 if channels_last else 1]
    inputs = [torch.randn(size).contiguous(memory_format=form) for size, form in zip([(2, 4, 5, 6), shape], formats)]
    with torch.set_grad_enabled(not freeze):
        assert assert_same(fused, plain, *inputs) == ["conv2d"]
        assert fused(*inputs).stride() == plain(*inputs).stride()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_residual():
    fused, plain = twins(net(lambda self, x: x + self.block(x), block=mlp()))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)])
    torch.testing.assert_close(fused(x).unbind(), plain(x).unbind())


def test_autocast_narrows_the_sum_before_prelu(x):
    fused, plain = twins(net(lambda self, x: self.act(self.fc(x) + x), fc=nn.Linear(8, 8), act=nn.PReLU()))
    assert assert_same(fused, plain, x) == ["linear"]
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fused, plain, x)


def test_nothing_moves_across_an_embedding_that_renormalises(x):
    def forward(self, x, indices):
        return F.relu(F.linear(x, self.table.weight) + self.table(indices))

    with torch.no_grad():
        assert_same(*twins(net(forward, table=nn.Embedding(8, 8, max_norm=0.1))), x, torch.arange(5))


def test_nothing_moves_across_an_update_of_its_statistics(x):
    def forward(self, x):
        z, norm = self.norm(self.fc(x)), self.norm
        return F.relu(z + F.batch_norm(x + 5, norm.running_mean, norm.running_var, training=True))

    with torch.no_grad():
        assert_same(*twins(trained(net(forward, fc=nn.Linear(8, 8), norm=nn.BatchNorm1d(8)))), x)


def test_batch_norm_of_one_channel_is_not_broadcast(x):
    with pytest.raises(RuntimeError, match="should contain 8 elements"):
        fusedact.fuse(layer(nn.BatchNorm1d(1)).eval())(x)


def test_in_place_gate_edits_what_a_hook_kept(x):
    model, kept = Gated(), []
    model.act.inplace = True
    model.gate.register_forward_hook(lambda module, inputs, output: kept.append(output))
    with torch.no_grad():
        model(x)
        fusedact.fuse(model)(x)
    torch.testing.assert_close(kept[1], kept[0])
