"""Source code that each Python version compiles in its own way. `fuse` must treat it alike on all of them."""

import dis
import textwrap

import pytest
import torch.nn.functional as F

from tests.rewrite.compare import assert_same, net, pair

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")

# These make a jump too long for one byte, and the index of an attribute's name too large for one.
LONG_BODY = "; ".join(["y = y + 0.01"] * 100)
MANY_NAMES = "if self.never: " + "; ".join(f"self.name{index}" for index in range(300))


def forward_with(body):
    """A forward that runs `body` after a chain. It is compiled from text, which a formatter leaves as it is."""
    source = f"def forward(self, x):\n    y = F.relu(self.fc(x))\n{textwrap.indent(body, '    ')}\n    return y"
    namespace = {"F": F, "__name__": __name__}
    exec(source, namespace)
    return namespace["forward"]


BLIND_TESTS = {
    "first of two targets": "a, b = self.child(x), None\nif a is None: y = -y",
    "second of two targets": "a, b = None, self.child(x)\nif b is None: y = -y",
    "beside an attribute": "a, b = self.child(x), self.never\nif a is None: y = -y",
    "first of three targets": "a, b, c = self.child(x), None, None\nif a is None: y = -y",
    "middle of three targets": "a, b, c = None, self.child(x), None\nif b is None: y = -y",
    "swapped": "a = None\nb = self.child(x)\na, b = b, a\nif a is None: y = -y",
    "chained": "a = b = self.child(x)\nif b is None: y = -y",
    "stored and loaded in one line": "a = self.child(x); y = -y if a is None else y",
    "loaded beside another": "a = self.child(x)\ny = y * (a is None)",
    "perhaps unbound": "if not self.never: a = self.child(x)\nif a is None: y = -y",
    "walrus": "if (a := self.child(x)) is None: y = -y",
    "walrus in a comprehension": "[a := self.child(x) for _ in (0,)]\nif a is None: y = -y",
    "variable of a comprehension": "y = y * [a is None for a in (self.child(x),)][0]",
    "variable of a generator": "y = y * any(a is None for a in (self.child(x),))",
    "inner function": "a = 0\ndef fill():\n    nonlocal a\n    a = self.child(x)\nfill()\nif a is None: y = -y",
    "carried round a loop": "a = 0\nfor _ in (0, 1):\n    if a is None: y = -y\n    a = self.child(x)",
    "long jump": f"if (self.child(x) if not self.never else self.never) is None: {LONG_BODY}\ny = y + 1",
    "many names": f"{MANY_NAMES}\nif x.is_cpu is True: y = -y",
}


@pytest.mark.parametrize("body", BLIND_TESTS.values(), ids=BLIND_TESTS)
def test_a_test_that_the_trace_cannot_see_takes_the_right_branch(x, body):
    child = net(lambda self, x: None if x.sum() > 0 else x)
    fused, plain = pair(forward_with(body), child=child, never=False)
    assert_same(fused, plain, x.abs())
    assert_same(fused, plain, -x.abs())


GUARDED_TESTS = {
    "stored and loaded in one line": "a = self.gain; y = y if a is None else y * a",
    "loaded after another is stored": "a = self.gain\nb = y + 1; y = b if a is None else b * a",
    "a small integer": "a = 2\nif a is not None: y = y * a",
    "perhaps unbound": "if self.gain: a = self.gain\nif a is not None: y = y * a",
    "getattr": "a = getattr(self, 'missing', 2)\nif a is not None: y = y * a",
    "builtins over generators": "y = y * all(n > 0 for n in (1, 2)) * len(tuple(n for n in (1, 2)))",
    "long jump": f"if self.gain is not None: {LONG_BODY}\ny = y + 1",
}


@pytest.mark.parametrize("body", GUARDED_TESTS.values(), ids=GUARDED_TESTS)
def test_a_test_that_the_guards_cover_is_fused(x, body):
    assert assert_same(*pair(forward_with(body), gain=3.0), x) == ["linear"]


def test_the_long_bodies_need_extended_arguments():
    for name in ("long jump", "many names"):
        assert "EXTENDED_ARG" in {step.opname for step in dis.get_instructions(forward_with(BLIND_TESTS[name]))}
