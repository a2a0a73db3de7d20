"""The loss under `fuse`: on real logits by default, and with its head under `logits=False`."""

import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.rewrite.loss.deferred import Deferred
from tests.support.harness import saved_tensors

CLASSES, HEAD, LOSS = 50, "linear_cross_entropy", "cross_entropy"
TOKENS = torch.arange(24).view(2, 12) * 7 % CLASSES
either = pytest.mark.parametrize("logits", [True, False])


@pytest.fixture(autouse=True)
def _library():
    with fusedact.options(route="library"):
        yield


def losses_in(calls):
    return [call.op for call in calls if call.op in (HEAD, LOSS) and call.route == "library"]


def trained(model, step):
    """What the step returns, the gradients of its first item, and the fused losses that ran."""
    model.zero_grad()
    with fusedact.record() as calls:
        output = step(model)
        output[0].backward()
    return output, {name: each.grad for name, each in model.named_parameters()}, losses_in(calls)


def assert_trains_as_eager(model, step, expected_ops, prepare=lambda model: None, tolerance=None, **options):
    eager, fused = model, fusedact.fuse(copy.deepcopy(model), **options)
    prepare(eager), prepare(fused)
    (expected, expected_gradients, _), (got, gradients, ops) = trained(eager, step), trained(fused, step)
    assert ops == expected_ops
    assert_close((got[0], gradients), (expected[0], expected_gradients), **tolerance or {})
    return got, expected


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)

    def forward(self, tokens, labels=None):
        logits = self.head(self.embedding(tokens))
        if labels is None:
            return None, logits
        return F.cross_entropy(logits.float().view(-1, logits.size(-1)), labels.view(-1)), logits


class WithCriterion(Handwritten):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def forward(self, tokens, labels=None):
        logits = self.head(self.embedding(tokens.flatten()))
        return self.criterion(logits, labels.flatten()), logits


class Untraceable(Handwritten):
    """`end` gets the model and its logits."""

    def forward(self, end):
        hidden = self.embedding(TOKENS)
        assert hidden.sum().item()
        return end(self, self.head(hidden))


def loss_of(logits, labels=TOKENS, **settings):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **settings)


@either
@pytest.mark.parametrize("cls", [Handwritten, WithCriterion])
def test_a_loss_in_traced_code(cls, logits):
    step = lambda model: model(TOKENS, TOKENS)  # noqa: E731
    got, expected = assert_trains_as_eager(cls(), step, [LOSS if logits else HEAD], logits=logits)
    assert torch.equal(got[1], expected[1]) if logits else got[1] is None


def test_backward_keeps_the_logits_and_no_copy_of_them():
    model = fusedact.fuse(Handwritten().bfloat16())
    saved, (_, logits) = saved_tensors(lambda: model(TOKENS, TOKENS))
    assert [each.data_ptr() for each in saved if each.numel() >= logits.numel()] == [logits.data_ptr()]


def test_a_call_without_a_loss_or_without_gradients_returns_its_logits():
    model = Handwritten()
    fused = fusedact.fuse(copy.deepcopy(model), logits=False)
    with torch.no_grad():
        assert_close(fused(TOKENS, TOKENS), model(TOKENS, TOKENS))
    (got,), _ = assert_trains_as_eager(model, lambda model: [model(TOKENS)[1].square().sum()], [], logits=False)
    assert type(fused(TOKENS)[1]) is type(got) is torch.Tensor


DEFERRED = {
    "a soft cap": lambda z: loss_of(torch.tanh(z / 0.5) * 0.5),
    "scales": lambda z: loss_of(2 * z.float().div(3)),
    "a shift": lambda z: loss_of(z[..., :-1, :].contiguous(), TOKENS[:, 1:], reduction="sum"),
    "one sequence": lambda z: F.cross_entropy(z[1].to(z.device), TOKENS[1], reduction="none").square().sum(),
}


@pytest.mark.parametrize("loss", DEFERRED.values(), ids=DEFERRED)
def test_what_the_head_defers(loss):
    step = lambda model: model(lambda _, z: (loss(z), z))  # noqa: E731
    (_, logits), _ = assert_trains_as_eager(Untraceable(), step, [HEAD], logits=False)
    assert logits is None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


def edit_after_a_view_and_a_product(z):
    view, product = z.view(-1, CLASSES), z * 2
    z.add_(torch.arange(CLASSES) / 9)
    return loss_of(view) + loss_of(product)


def read_without_gradients_first(z):
    with torch.no_grad():
        largest = (z * 2).amax()
    return loss_of(z) * largest


READERS = {
    "some classes": lambda z: loss_of(z[..., :49], TOKENS % 49),
    "class weights": lambda z: loss_of(z, weight=torch.arange(CLASSES) / 9),
    "probabilities": lambda z: F.cross_entropy(z[0], torch.full((12, CLASSES), 0.02)),
    "classes on axis 1": lambda z: F.cross_entropy(z.transpose(1, 2), TOKENS),
    "a narrower dtype": lambda z: loss_of(z.to(torch.bfloat16).float()),
    "a Function": lambda z: loss_of(Doubled.apply(z.float() / 3)),
    "a list": lambda z: loss_of(torch.cat([z, z * 2]), TOKENS.repeat(2, 1)),
    "an edit": edit_after_a_view_and_a_product,
    "no_grad": read_without_gradients_first,
}


@pytest.mark.parametrize("loss", READERS.values(), ids=READERS)
def test_any_other_reader_gets_real_logits(loss):
    step = lambda model: model(lambda _, z: (loss(z), z))  # noqa: E731
    (_, got), (_, expected) = assert_trains_as_eager(Untraceable(), step, [], logits=False)
    assert type(got) is torch.Tensor and torch.equal(got, expected)


@dataclass(frozen=True)
class Output:
    logits: object


def test_deferred_logits_never_leave_forward():
    model = fusedact.fuse(Untraceable(), logits=False)
    _, nested = model(lambda _, z: (loss_of(z), {"list": [z], "object": Output(z.float())}))
    assert nested == {"list": [None], "object": Output(None)} and "forward" not in vars(model.head)

    expected = model(lambda _, z: z).detach()
    model(lambda model, z: (loss_of(z), setattr(model, "kept", z)))
    model.head.weight.detach().zero_()
    assert torch.equal(model.kept, expected)

    with pytest.raises(ZeroDivisionError):
        model(lambda *_: 1 / 0)
    assert type(model.head(torch.ones(8))) is torch.Tensor


def test_a_head_under_a_checkpoint_is_not_deferred():
    def end(model, _):
        return [checkpoint(lambda x: loss_of(model.head(x)), model.embedding(TOKENS), use_reentrant=False)]

    assert_trains_as_eager(Untraceable(), lambda model: model(end), [], logits=False)


@either
def test_autocast(logits):
    step = torch.autocast("cpu", torch.bfloat16)(lambda model: model(TOKENS, TOKENS))
    tolerance = {"rtol": 2**-6, "atol": 2**-10}
    assert_trains_as_eager(Handwritten(), step, [LOSS if logits else HEAD], tolerance=tolerance, logits=logits)


def test_a_16_bit_loss_keeps_its_dtype():
    model = fusedact.fuse(Untraceable().bfloat16(), logits=False)
    losses = model(lambda _, z: (loss_of(z), loss_of(z.float())))
    assert [loss.dtype for loss in losses] == [torch.bfloat16, torch.float32]


@either
def test_a_bad_label_is_an_error(logits):
    with pytest.raises(IndexError, match="Target 50 is out of bounds"):
        fusedact.fuse(Handwritten(), logits=logits)(TOKENS, torch.full_like(TOKENS, CLASSES))


def test_bad_options():
    with pytest.raises(TypeError, match="logits must be True or False"):
        fusedact.fuse(Handwritten(), logits=None)
    with pytest.raises(ValueError, match="logits=False is for training"):
        fusedact.fuse(Handwritten().eval(), logits=False, freeze=True)


def language_model(kind="llama", **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": CLASSES, "use_cache": False}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | settings))


def with_labels(**more):
    return lambda model: model(input_ids=TOKENS, **{"labels": TOKENS} | more)


MODELS = {
    "plain": ({}, {}),
    "a tuple": ({}, {"return_dict": False}),
    "a tied head": ({"tie_word_embeddings": True}, {}),
    "shift_labels": ({}, {"shift_labels": TOKENS.flip(1), "num_items_in_batch": torch.tensor(40)}),
    "a soft cap": ({"kind": "gemma2", "final_logit_softcapping": 0.1}, {}),
    "an auxiliary loss": ({"kind": "mixtral", "num_local_experts": 4, "output_router_logits": True}, {}),
}


@either
@pytest.mark.parametrize(("settings", "inputs"), MODELS.values(), ids=MODELS)
def test_a_language_model(settings, inputs, logits):
    model, ops = language_model(**settings), [LOSS if logits else HEAD]
    got, expected = assert_trains_as_eager(model, with_labels(**inputs), ops, logits=logits)
    place = -1 if isinstance(got, tuple) else "logits"
    assert_close(got[place], expected[place] if logits else None)


def test_by_default_the_logits_can_be_read_and_trained_on():
    def step(model):
        output = with_labels()(model)
        assert type(output.logits) is torch.Tensor
        return output.loss + output.logits.square().mean(), output.logits.argmax(-1)

    got, expected = assert_trains_as_eager(language_model(), step, [LOSS])
    assert torch.equal(got[1], expected[1])


@either
@pytest.mark.parametrize(
    ("label", "items", "expected"), [(1, 12, 0.34657), (-100, None, math.nan), (-100, 12, 0)], ids=str
)
def test_the_count_of_items(label, items, expected, logits):
    model = fusedact.fuse(language_model(vocab_size=4), logits=logits)
    model.lm_head.weight.detach().zero_()
    labels = torch.full((1, 4), label)
    output, gradients, ops = trained(
        model, lambda model: model(labels.clamp(0), labels=labels, num_items_in_batch=items)
    )
    assert ops and output.loss.item() == pytest.approx(expected, rel=1e-4, nan_ok=True)
    assert gradients["lm_head.weight"].any() == (label != -100)


def test_a_frozen_head_has_no_buffer_of_its_size():
    model = fusedact.fuse(language_model(vocab_size=999), logits=False)
    model.lm_head.requires_grad_(False)
    saved, _ = saved_tensors(lambda: with_labels()(model))
    assert [each.data_ptr() for each in saved if each.numel() >= 999 * 16] == [model.lm_head.weight.data_ptr()]


def test_a_head_with_a_hook_computes_its_logits():
    seen = []

    def add_hook(model):
        model.lm_head.register_forward_hook(lambda *arguments: seen.append(type(arguments[-1])))

    assert_trains_as_eager(language_model(), with_labels(), [LOSS], add_hook, logits=False)
    assert seen == [torch.Tensor] * 2


@pytest.mark.parametrize(("adapted", "op"), [("q_proj", HEAD), ("lm_head", LOSS)])
def test_adapters_that_are_added_later(adapted, op):
    peft = pytest.importorskip("peft")

    def step(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=[adapted], init_lora_weights=False, task_type="CAUSAL_LM")
        return with_labels()(peft.get_peft_model(model, config))

    assert_trains_as_eager(language_model(), step, [op], logits=False)


def test_a_users_loss_function_gets_plain_logits_by_default():
    def loss_function(logits, labels, **_):
        assert not isinstance(logits, Deferred)
        return loss_of(logits, labels)

    assert_trains_as_eager(
        language_model(), with_labels(), [], lambda model: setattr(model, "loss_function", loss_function)
    )


@either
def test_copies_unfuse_and_exclude(logits):
    model, op = language_model(), LOSS if logits else HEAD
    original = model.loss_function
    fusedact.fuse(model, logits=logits)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert trained(twin, with_labels())[2] == [op]
    assert trained(fusedact.fuse(model, logits=logits, exclude=["lm_head"]), with_labels())[2] == []
    output, _, ops = trained(fusedact.unfuse(fusedact.fuse(model, logits=logits)), with_labels())
    assert not ops and output.logits is not None and model.loss_function is original
    assert b"fusedact" not in pickle.dumps(model)


@either
def test_explain_and_compare(logits):
    model, op = fusedact.fuse(language_model(), logits=logits), LOSS if logits else HEAD
    preview, report = fusedact.explain(model), fusedact.explain(model, TOKENS, labels=TOKENS)
    assert [(each.name, each.pattern, each.route) for each in (preview.fused[-1], report.fused[-1])] == [
        ("lm_head", op, None),
        ("lm_head", op, "library"),
    ]
    assert report.difference < 1e-5
    with fusedact.record() as calls:
        comparison = fusedact.compare(fusedact.unfuse(model), with_labels(), seconds=0, logits=logits)
    assert comparison.difference < 1e-5 and set(losses_in(calls)) == {op}
    assert trained(model, with_labels())[2] == []


@pytest.mark.slow
@either
def test_torch_compile_sees_the_original(logits):
    model = language_model()
    fused = torch.compile(fusedact.fuse(copy.deepcopy(model), logits=logits), backend="eager", fullgraph=True)
    assert_close(with_labels()(fused).to_tuple(), with_labels()(model).to_tuple())


class Cooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.loss = nn.Linear(12, CLASSES), nn.CrossEntropyLoss()

    def forward(self, x, target):
        logits = self.head(x)
        return self.loss(logits, target), logits.div_(2)


def test_a_model_that_overwrites_its_logits_keeps_pytorchs_loss():
    assert_trains_as_eager(Cooling(), lambda model: model(TOKENS / CLASSES, TOKENS[:, 1]), [])
