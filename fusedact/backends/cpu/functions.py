"""Elementary functions on vectors of float32, to a few roundings. They call no library."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusedact.backends.cpu.code import DOUBLE, FLOAT, INT32, Cell, Var

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then in the low bits

# Constants as sums of floats, so that a multiple of one can be subtracted without cancelling.
_LN2 = 0.693145751953125, 1.42860682e-06
_PI = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15
# 1 / pi in pieces of 28 bits, whose products with a float32 are exact in float64.
_INVERSE_PI = [
    digits * 2.0 ** (-28 * place)
    for place, digits in enumerate([0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F], 1)
]

# Minimax fits, from the constant term up.
_EXP = 0.499999996, 0.166665772, 0.0416668537, 0.00836316213, 0.001390129
_LOG = 0.666666851, 0.399887619, 0.29580608
_SIN = -0.166666667, 0.00833333269, -0.000198410683, 2.75351535e-06, -2.4051133e-08
_ERF = 1.12837917, -0.376126258, 0.112835851, -0.0268538119, 0.00518832756, -0.000801019252, 7.85385769e-05
_ERFC = (0.211612823, 0.21066092, 0.205231649, 0.121831781, 0.27293829, -0.228243772, 0.431346406, -0.286805414,
         0.0614273177)  # fmt: skip
_ATAN = [(-1) ** term / (2 * term + 1) for term in range(9)]  # Taylor's series, which serves up to tan(pi / 8)


def _polynomial(x: Var, coefficients: Sequence[float]) -> Var:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.call("fma", total, coefficient)
    return total


def _remainder(x: Var, multiple: Var, constant: Sequence[float]) -> Var:
    for part in constant:
        x = multiple.call("fma", -part, x)
    return x


def maximum(x: Var, bound: Var | float) -> Var:
    """NaN in `x` stays."""
    return (x < bound).select(bound, x)


def minimum(x: Var, bound: Var | float) -> Var:
    return (x > bound).select(bound, x)


def sqrt(x: Var) -> Var:
    return x.call("sqrt")


def _power_of_two(x: Var, factor: float) -> tuple[Var, Var]:
    """The integer n nearest to `x * factor`, and 2 ** (n - 1). The halving lets the largest results be finite."""
    shifted = x.call("fma", factor, _ROUNDER + 126)
    return shifted - (_ROUNDER + 126), (shifted.cast("bitcast", INT32) << 23).cast("bitcast", FLOAT)


def _twice_exp(small: Var) -> Var:
    return _polynomial(small, [2 * each for each in (1, 1, *_EXP)])


def exp(x: Var) -> Var:
    """Results under 1.7e-38 are 0."""
    x = minimum(maximum(x, -87.3), 89.0)
    n, power = _power_of_two(x, 1 / math.log(2))
    return power * _twice_exp(_remainder(x, n, _LN2))


def exp2(x: Var) -> Var:
    x = minimum(maximum(x, -126.0), 128.0)
    n, power = _power_of_two(x, 1.0)
    return power * _twice_exp((x - n) * math.log(2))


def expm1(x: Var) -> Var:
    x = minimum(maximum(x, -30.0), 89.0)
    n, power = _power_of_two(x, 1 / math.log(2))
    r = _remainder(x, n, _LN2)
    return 2.0 * power.call("fma", (r * r).call("fma", _polynomial(r, _EXP), r), power - 0.5)


def log(x: Var) -> Var:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**23, x).cast("bitcast", INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    f = (bits - (exponent << 23)).cast("bitcast", FLOAT) - 1.0
    s, n = f / (f + 2.0), exponent.to(FLOAT) - is_subnormal.select(23.0, 0.0)
    y = n.call("fma", math.log(2), f - s * (f - s * s * _polynomial(s * s, _LOG)))
    return ((x > 0) & (x < math.inf)).select(y, (x < 0).select(math.nan, (x <= 0).select(-math.inf, x)))


def log1p(x: Var) -> Var:
    u = 1.0 + x
    return log(u) + ((u > 0) & (u < math.inf)).select((x - (u - 1.0)) / u, 0.0)


def erfc(x: Var) -> Var:
    t = 1.0 / x.call("fabs").call("fma", 0.375, 1.0)
    tail = t * _polynomial(t, _ERFC) * exp(-x * x)
    return (x < 0).select(2.0 - tail, tail)


def erf(x: Var) -> Var:
    a = x.call("fabs")
    return (a < 1).select(x * _polynomial(x * x, _ERF), (1.0 - erfc(a)).call("copysign", x))


def _wave(x: Var, phase: float) -> Var:
    """sin(x + phase * pi), from the count of half turns and what is left of x."""
    shifted = x.call("fma", 1 / math.pi, phase) + _ROUNDER
    count, left = Cell(shifted), Cell(_remainder(x, shifted - _ROUNDER - phase, _PI))
    is_large = x.call("fabs") > 1e5
    with x.code.when(is_large.reduce("or")):
        wide = x.to(DOUBLE)
        turns = wide.like(phase)
        for piece in _INVERSE_PI:
            turns += (wide * piece) - 2.0 * (wide * (piece / 2)).call("roundeven")
        whole = turns.call("roundeven")
        count.set(is_large.select(whole.to(FLOAT) + _ROUNDER, count.get()))
        left.set(is_large.select(((turns - whole) * math.pi).to(FLOAT), left.get()))
    r = left.get()
    y = r.call("fma", r * r * _polynomial(r * r, _SIN), r).cast("bitcast", INT32)
    return (y ^ (count.get().cast("bitcast", INT32) << 31)).cast("bitcast", FLOAT)


def sin(x: Var) -> Var:
    return _wave(x, 0.0)


def cos(x: Var) -> Var:
    return _wave(x, 0.5)


def tan(x: Var) -> Var:
    return sin(x) / cos(x)


def atan(x: Var) -> Var:
    """The angle from the nearest of 0, pi / 4 and pi / 2."""
    a = x.call("fabs")
    is_steep, is_flat = a > math.tan(3 * math.pi / 8), a < math.tan(math.pi / 8)
    t = is_flat.select(a, is_steep.select(-1.0, a - 1.0) / is_steep.select(a, a + 1.0))
    nearest = is_flat.select(0.0, is_steep.select(math.pi / 2, math.pi / 4))
    return t.call("fma", _polynomial(t * t, _ATAN), nearest).call("copysign", x)


def asin(x: Var) -> Var:
    return atan(x / sqrt((1.0 - x) * (1.0 + x)))


def acos(x: Var) -> Var:
    return 2.0 * atan(sqrt((1.0 - x) / (1.0 + x)))


def sinh(x: Var) -> Var:
    """From half the angle, since exp(x) overflows before the result does."""
    m = expm1(0.5 * x.call("fabs"))
    inverse = 1.0 / (m + 1.0)
    return (m * (1.0 + inverse) * (0.5 * (m + 1.0 + inverse))).call("copysign", x)


def cosh(x: Var) -> Var:
    root = exp(0.5 * x.call("fabs"))
    return 0.5 * root * root + 0.5 / (root * root)


def tanh(x: Var) -> Var:
    e = expm1(2.0 * minimum(x.call("fabs"), 10.0))
    return (e / (e + 2.0)).call("copysign", x)


def _area(x: Var, excess: Var) -> Var:
    """log1p(excess), which is log(2 x) where x is so large that its square may have overflowed."""
    is_large = x > 1e9
    return log1p(is_large.select(x, excess)) + is_large.select(math.log(2), 0.0)


def asinh(x: Var) -> Var:
    a = x.call("fabs")
    return _area(a, a + a * a / (1.0 + sqrt(a.call("fma", a, 1.0)))).call("copysign", x)


def acosh(x: Var) -> Var:
    return (x < 1).select(math.nan, _area(x, x - 1.0 + sqrt((x - 1.0) * (x + 1.0))))


def atanh(x: Var) -> Var:
    a = x.call("fabs")
    return (0.5 * log1p(2.0 * a / (1.0 - a))).call("copysign", x)
