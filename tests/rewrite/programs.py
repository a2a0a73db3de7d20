"""Seeded modules written in ordinary Python, as source text, with the things that happen to them between calls."""

import functools
import random
import textwrap

PRELUDE = """
import functools, types, torch
import torch.nn.functional as F
from torch import nn

STATE, LOG, CONFIG, GAIN = {"mask": None, "gain": 2.0}, [], types.SimpleNamespace(gain=0.5, deep=True), 1.5

class Schedule:
    def __init__(self): self.value = 1.0
    def step(self): self.value += 0.25

class Reader(nn.Module):
    def __init__(self, schedule): super().__init__(); self.schedule, self.fc = schedule, nn.Linear(4, 4)
    def forward(self, x):
        x = F.silu(self.fc(x)) * self.schedule.value
        return x if STATE["mask"] is None else x * STATE["mask"]

class Counter(nn.Module):
    def __init__(self, schedule): super().__init__(); self.schedule, self.calls, self.last = schedule, 0, None
    def forward(self, x):
        self.calls += 1
        self.last = x.detach() + 1
        self.schedule.step()
        STATE["gain"] = -STATE["gain"]
        CONFIG.gain += 0.125
        LOG.append(self.calls)
        return x

class Head(nn.Module):
    def __init__(self): super().__init__(); self.fc, self.skip, self.rate = nn.Linear(4, 4), None, 0.5
    def keep(self, x): self.skip = x.detach() * 2
    def forward(self, x): return self.fc(x) * self.rate if self.skip is None else self.fc(x) + self.skip.mean()

class Meddler(nn.Module):
    def __init__(self, head): super().__init__(); self.others = [head]
    def forward(self, x):
        self.others[0].rate += 0.25
        if x.sum() > 0: self.others[0].keep(x)
        return x

class DropPath(nn.Module):
    def __init__(self): super().__init__(); self.rate = 0.25
    def forward(self, x):
        if self.rate == 0.0 or not self.training: return x
        keep = 1 - self.rate
        mask = x.new_empty((x.shape[0], 1)).bernoulli_(keep)
        return x * (mask.div_(keep) if keep > 0.0 else mask)

class Maybe(nn.Module):
    def forward(self, x): return x if x.sum() > 0 else None

class Pair(nn.Module):
    def forward(self, x):
        with torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad():
            return x + 1, (x if x.mean() > 0 else None)

class Editor(nn.Module):
    def forward(self, x):
        LOG.append("edit")
        return x.mul_(0.5)

class Output(dict):
    def __init__(self, y, **rest):
        super().__init__(y=y, **rest)
        STATE["gain"] += 1

def blend(x, y=None, *, weight=0.5): return x if y is None else x * weight + y
def note(x): LOG.append(tuple(x.shape)); return x
def collect(found, x): found.append(x); return x
def check(x):
    if x.size(0) > 3: raise ValueError(f"too many rows: {x.size(0)}")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.wide = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 8)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.act, self.drop, self.norm = nn.GELU(), nn.Dropout(0.25), nn.BatchNorm1d(4, momentum=None)
        self.schedule = Schedule()
        self.reader, self.counter = Reader(self.schedule), Counter(self.schedule)
        self.maybe, self.pair, self.editor = Maybe(), Pair(), Editor()
        self.head, self.drop_path = Head(), DropPath()
        self.meddler = Meddler(self.head)
        self.gamma, self.total = nn.Parameter(torch.randn(4)), nn.Buffer(torch.zeros(()))
        self.flag, self.gain, self.extra, self.steps = True, 0.75, None, 0
        self.gains, self.table, self.seen = [0.5, 2.0], {"gain": 1.25}, []

    @property
    def twice(self): return 2 * self.gain
    @property
    def ticking(self):
        self.steps += 1
        return self.steps
    @functools.cached_property
    def cached(self): return self.gamma.detach() * 2
    def inner(self, x): return torch.tanh(self.fc2(x))
"""

# In these, `@` stands for any of the variables a, b and c, and <name> for any entry of that list.
CHOICES = {
    "layer": ["self.fc1", "self.fc2", "self.layers[0]", "self.layers[-1]"],
    "act": ["F.relu", "F.gelu", "torch.tanh", "self.act", "torch.sigmoid", "F.silu", "F.relu_", "F.leaky_relu"],
    "number": [
        *["2", "0.5", "self.gain", "GAIN", "CONFIG.gain", "STATE['gain']", "self.schedule.value", "self.twice"],
        *["self.gains[-1]", "self.table.get('gain', 3)", "len(self.seen)", "self.counter.calls", "@.dim()", "shift"],
        *["@.size(0)", "self.gamma", "self.total", "getattr(self, 'bonus', 1)", "sum(self.gains)"],
        *["self.head.rate", "(1 - self.gain)", "1 / (self.gain + 9)", "max(self.gain, 1.0)", "int(self.gain)"],
    ],
    "test": [
        *["self.flag", "self.training", "not CONFIG.deep", "self.extra is None", "mask is not None", "@.dim() == 2"],
        *["@.size(0) > 2", "@.sum() > 0.1", "@.dtype == torch.float32", "'gain' in self.table", "self.gain > 1"],
        *["isinstance(@, torch.Tensor)", "hasattr(self, 'bonus')", "torch.is_grad_enabled()", "<test> and <test>"],
    ],
    "value": [
        *["<act>(<layer>(@))"] * 4,
        *["<act>(<layer>(@) + @)", "@ + <layer>(<act>(<layer>(@)))", "<layer>(<act>(<layer>(@)) * <layer>(@))"],
        *["<act>(<layer>(@)) * <number>", "@ + <number> * <layer>(@)", "<act>(<number> * <layer>(@))", "<layer>(@)"],
        *["self.block(@)", "<act>(self.norm(<layer>(@)))", "<act>(self.norm(@) + @)", "self.drop(<value>)", "<act>(@)"],
        *["self.reader(@)", "self.counter(<value>)", "self.inner(@)", "blend(@, self.extra)", "blend(@, y=mask)"],
        *["@", "@.view(@.shape)", "@ + torch.rand(4)", "(<value> if <test> else <value>)", "self.editor(<layer>(@))"],
        *["<act>(self.head(@))", "<act>(self.head(self.meddler(@)))", "<act>(self.head(self.block(@)))"],
        *["@ + self.drop_path(<layer>(@))", "self.meddler(<value>)"],
    ],
    "plain": [
        *["@ = <value>"] * 14,
        *["@ += <value>", "@ *= <number>", "@.relu_()", "@.add_(1)", "a, b = b, a", "self.total.add_(1)", "check(@)"],
        "z = <layer>(@)\n<statement>\n@ = <act>(z)",
        "z = <layer>(@)\nz += @\n@ = <act>(z)",
        "z = <act>(<layer>(@))\nz.mul_(2)\n@ = z",
        "z = <layer>(@)\ny = <act>(z)\n@ = y * z.size(0)",
        "u, v = self.wide(@).chunk(2, -1)\n@ = <act>(u) * v",
        "if <test>:\n    <statement>",
        "if <test>:\n    <statement>\nelse:\n    <statement>",
        "if <test>: return <result>",
        "for layer in self.layers: @ = <act>(layer(@))",
        "for gain in self.gains[:3]:\n    <statement>\n    @ = @ * gain",
        "t = self.gamma\nwhile t.dim() < a.dim(): t = t[None]\n@ = @ * t",
        "parts = [@]\nparts.append(<value>)\n@ = torch.stack(parts).mean(0)",
        "@ = sum(<act>(layer(@)) for layer in self.layers)",
        "found.append(<value>)",
        "collect(found, <value>)",
        "f = lambda t: <act>(<layer>(t)) * <number>\n<statement>\n@ = f(@)",
        "assert @.size(0) < 4, 'too long'",
        "if <test> and @.size(0) == 1: raise KeyError('half way')",
        "u, v = self.pair(@)\n@ = u",
    ],
    "hard": [
        *["self.steps += 1", "self.seen.append(1)", "self.schedule.step()", "note(@)", "@ = @ * self.ticking"],
        *["@ = @ * self.cached", "self.table['gain'] = 0.5", "@[0] = 0", "@ = @ * (a is b)", "u, v, w = self.pair(@)"],
        "STATE['mask'] = mask\n@ = self.reader(@)\nSTATE['mask'] = None",
        "parts = [@]\nparts += self.wide(@).chunk(2, -1)\n@ = parts[1] + parts[2]",
        "out = {}\nout['found'] = found = []\nfound.append(<value>)\nfound = out",
        "u, v = self.maybe(@), None\nif u is None: @ = <value>",
        "u, v = self.pair(@)\n@ = blend(u, v)",
        "u = self.pair(@)[1]\nif u is not None:\n    <statement>",
        "@ = blend(@, self.counter.last)",
        "gains = self.gains\ngains += [1.0]",
        "found = [found, found]",
        "found = self.gains",
        "with torch.no_grad(): @ = <value>",
        "try: @ = <layer>(self.wide(@))\nexcept RuntimeError: @ = <value>",
        "if <test>: @ = <act>(<layer>(self.wide(@)))",
        "z = <layer>(@)\ny = <act>(z)\ny.unsqueeze_(0)\n@ = y[0] * z.dim() * y.dim()",
    ],
    "statement": ["<plain>"] * 9 + ["<hard>"],
    "result": [
        "@",
        "a + b + c",
        "a, b, c",
        "{'y': <value>, 'rest': [a, None]}",
        "<value>, found",
        "Output(<value>, rest=(a, <number>))",
    ],
}

# What a user does between two calls.
CHANGES = [
    *["pass", "model.flag = not model.flag", "model.gain += 1", "model.bonus = 3", "model.extra = torch.ones(4)"],
    *["GAIN = -GAIN", "CONFIG.deep = False", "STATE['gain'] = 4.0", "model.schedule.step()", "model.table.clear()"],
    *["model.gains.append(-1.0)", "model.act = nn.Softplus().train(model.training)", "model.fc1.bias = None"],
    "model.fc1.weight.data.mul_(0.5)",
    "model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})",
    "model.layers.append(nn.Linear(4, 4).train(model.training))",
    "model.fc1.register_forward_hook(lambda module, args, y: LOG.append(y.detach().clone()))",
    "model.act.register_forward_pre_hook(lambda module, args: setattr(model, 'gain', model.gain + 1))",
    "model.block[0].register_forward_hook(lambda module, args, y: model.head.keep(y))",
    "model.fc2.register_forward_hook(lambda module, args, y: setattr(model.head, 'rate', model.head.rate * 2))",
    "model.head.fc.register_forward_hook(lambda module, args, y: y + 1)",
    "hook = model.block[2].register_forward_hook(lambda module, args, y: (hook.remove(), -y)[1])",
    *["model.head.skip = None", "model.gain = 0.0", "model.gain = 1", "model.drop_path.rate = 1.0"],
    "blend.__kwdefaults__['weight'] = 2.0",
    "Model.inner.__code__ = (lambda self, x: -self.fc2(x)).__code__",
    "Model.twice = property(lambda self: 3 * self.gain)",
]

# Numbers that a schedule moves before every call.
SCHEDULE = """
model.gain *= 1.25; model.head.rate -= 0.125; model.table['gain'] = model.gain; GAIN += 0.5
model.drop_path.rate *= 0.5; model.drop.p *= 0.5; model.block[1].momentum *= 2
"""


@functools.lru_cache(maxsize=1)
def compiled(source):
    return compile(source, "<program>", "exec")


def _expand(text, rng, depth):
    lines = []
    for line in text.split("\n"):
        while (start := next((line.find(f"<{name}>") for name in CHOICES if f"<{name}>" in line), None)) is not None:
            name = line[start + 1 : line.index(">", start)]
            options = CHOICES[name] if depth < 5 else CHOICES[name][:4]  # the first few hold nothing deeper
            expansion = _expand(rng.choice(options), rng, depth + 1)
            line = line.replace(f"<{name}>", expansion.replace("\n", "\n" + " " * start), 1)
        lines.append("".join(rng.choice("abc") if letter == "@" else letter for letter in line))
    return "\n".join(lines)


def program(seed):
    """The source of a class `Model`, and some calls: each a change, a number of rows, and whether it has a mask."""
    rng = random.Random(seed)
    statements = ["<statement>"] * rng.randint(1, 4)
    statements.insert(rng.randint(0, len(statements)), "@ = <act>(<layer>(@))")  # one with no chain gets no site
    body = _expand("\n".join([*statements, "return <result>"]), rng, 0)
    forward = "def forward(self, x, mask=None, *, shift=1):\n    a, b, c, found = x, x + 1, x * 0.5, []\n"
    source = PRELUDE + textwrap.indent(forward + textwrap.indent(body, "    "), "    ")
    calls = [(rng.choice(CHANGES), rng.choice([1, 2, 3, 3, 3, 5]), rng.random() < 0.3) for _ in range(3)]
    if rng.random() < 0.5:
        calls = [(SCHEDULE + change, *rest) for change, *rest in calls]
    return source, [("pass", 3, False), *calls]
