"""Square brackets, with a dense target, index or value."""

import numpy as np

from audit import Family, case, flags, indices, reals

READ, WRITE = (Family.INDEXING, "Tensor.__getitem__"), (Family.INDEXING, "Tensor.__setitem__")


@case(*READ)
def read_slices_lists_and_arrays(x=reals(5, 7)):
    return x[1:, ::-2], x[3], x[..., None, 2], x[[4, 0]], x[:, np.arange(7) % 2 == 0]


@case(*READ)
def read_by_tensors(x=reals(5, 7), rows=indices(5, 7), columns=indices(7, 7)):
    return x[rows, columns]


@case(*READ)
def read_by_mask(x=reals(5, 7), mask=flags(5, 7)):
    return x[mask]


@case(*WRITE, writes="x")
def write_a_slice(x=reals(7, 5), value=reals(5)):
    x[2:5] = value


@case(*WRITE, writes="x")
def write_by_tensor(x=reals(5, 7), rows=indices(5, 5), value=reals(5, 7)):
    x[rows] = value


@case(*WRITE, writes="x")
def write_by_mask(x=reals(5, 7), mask=flags(5), value=reals(7)):
    x[mask] = value


@case(*WRITE, writes="x")
def write_numbers_and_arrays(x=reals(5, 7)):
    x[1], x[2:, 3], x[[0, 4]] = 0.5, [1, 2, 3], np.arange(7.0)


@case(*WRITE, writes="x")
def add_to_a_slice(x=reals(7, 5), value=reals(5)):
    x[2:5] += value
