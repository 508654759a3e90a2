"""Every operator that Tensor has: plain, reflected and in place, and with numbers and arrays."""

import operator

import numpy as np

import meshcast as mc
from audit import Family, case, indices, reals

POSITIVE = reals(5, 7, low=0.5), reals(7, low=0.5)
WHOLE = indices(9, 5, 7, low=1), indices(4, 7, low=1)
COMPARISONS = dict.fromkeys(["eq", "ne", "lt", "le", "gt", "ge"], WHOLE)
ARITHMETIC = {
    **dict.fromkeys(["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"], POSITIVE),
    **dict.fromkeys(["and", "or", "xor", "lshift", "rshift"], WHOLE),
    "matmul": (reals(7, 7), reals(7, 7)),
}


def add_pair(method, left, right, **options):
    @case(Family.OPERATORS, f"Tensor.{method}", **options)
    def operators(x=left, y=right):
        return getattr(x, method)(y)


def add_foreign_operands(name, left, right):
    apply, array = getattr(operator, f"__{name}__"), right(1)

    @case(Family.OPERATORS, f"Tensor.__{name}__")
    def operators_with_arrays_and_numbers(x=left):
        with mc.trace() as t:
            results = [apply(x, array), apply(array, x)]
        assert len(t.conversions) == 2 * x.is_dist()
        if name != "matmul":
            results += [apply(x, 2), apply(2, x), apply(np.int64(2), x)]
        assert all(result.is_dist() == x.is_dist() for result in results)
        return results


for name, operands in (ARITHMETIC | COMPARISONS).items():
    add_pair(f"__{name}__", *operands)
    add_foreign_operands(name, *operands)
    if name in ARITHMETIC:
        add_pair(f"__r{name}__", *operands)
        add_pair(f"__i{name}__", *operands, writes="x")


@case(Family.OPERATORS, "Tensor.__neg__", "Tensor.__pos__", "Tensor.__abs__")
def signs(x=reals(5, 7)):
    return -x, +x, abs(x)


@case(Family.OPERATORS, "Tensor.__invert__")
def invert(x=indices(9, 5, 7)):
    return ~x
