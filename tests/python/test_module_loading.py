"""A module loads any library's arrays, and says so when a tie makes it drop one."""

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from meshcast import dist, nn
from meshcast.models import Bert
from pykit import refused

MESH = dist.ProcessMesh([0, 1, 2])
LAYOUTS = [None, dist.Replicate(), dist.Shard(0)]


class Tensor:
    """Is like PyTorch's, which does not export a tensor that requires a gradient."""

    __module__ = "torch"

    def __init__(self, array, requires_grad=False):
        self.array, self.requires_grad = array, requires_grad

    def detach(self):
        return Tensor(self.array)

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("use tensor.detach()")
        return self.array.__dlpack__(**options)


def placed(array, placement):
    return array if placement is None else dist.shard_tensor(array, MESH, [placement])


def tied_pair(placement=None):
    model = nn.Module()
    model.table = model.head = nn.Parameter(placed(mc.zeros((4, 2)), placement))
    return model


@pytest.mark.parametrize("device", ["cpu", "meta", "xla_cpu"])
@pytest.mark.parametrize("own", LAYOUTS, ids=str)
@pytest.mark.parametrize("given", LAYOUTS, ids=str)
def test_different_values_for_a_tie_get_a_warning_with_both_keys(device, own, given):
    first = np.float32([[np.nan, 1], [2, 3], [4, 5], [6, 7]])
    last = first + np.float32([[0, 0], [0, 0], [0, 0], [0, 1]])
    with mc.default_device(device):
        model = tied_pair(own)
    with pytest.warns(UserWarning, match="table and head .* that of head") as caught:
        model.load_state_dict({"head": placed(last, given), "table": first})
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(model.table.numpy(), last)
    model.load_state_dict({"table": first.astype(np.float64), "head": placed(first, given)})
    np.testing.assert_array_equal(model.table.numpy(), first)


def test_a_warning_that_is_an_error_leaves_the_module_as_it_was():
    model = tied_pair()
    with pytest.raises(UserWarning):
        model.load_state_dict({"table": mc.ones((4, 2)), "head": mc.full((4, 2), 2.0)})
    assert not model.table.any()


def test_comparing_dense_values_for_a_tie_needs_no_collective():
    model = tied_pair(dist.Shard(0))
    with mc.trace() as trace:
        model.load_state_dict({"table": mc.ones((4, 2)), "head": mc.ones((4, 2))})
        model.load_state_dict(model.state_dict())
    assert trace.collectives == []


@pytest.mark.parametrize("device", ["cpu", "meta", "xla_cpu"])
def test_any_dlpack_producer_loads_and_is_copied(device):
    with mc.default_device(device):
        model = nn.Linear(2, 3)
    weight, bias = np.arange(6, dtype=np.float32).reshape(2, 3).T, np.float32([1, 2, 3])
    halves = mc.asarray(bias).astype(mc.bfloat16)
    for given in Tensor(halves), Tensor(bias, requires_grad=True):
        model.load_state_dict({"weight": Tensor(weight), "bias": given})
        assert model.bias.tolist() == [1, 2, 3]
    weight[:], bias[:] = 0, 0
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0, 3], [1, 4], [2, 5]], [1, 2, 3])
    with refused(BufferError, "load_state_dict", "bias", unchanged=[model.weight]):
        model.load_state_dict({"weight": weight, "bias": Tensor(bias.astype(np.complex64))})


def test_a_model_and_a_file_take_another_librarys_state_dict(tmp_path):
    weights, ids = kit.bert_weights(), kit.token_ids(0)
    foreign = {name: Tensor(w) for name, w in weights.items()}
    mc.save(foreign, tmp_path)
    for stored in foreign, mc.load(tmp_path):
        kit.assert_close(Bert(kit.BERT, stored).eval()(ids), kit.bert(weights, ids))
