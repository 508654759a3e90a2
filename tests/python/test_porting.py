"""Habits from PyTorch and Paddle either work or raise; none is ignored."""

import operator
import re

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast._foreign import FUNCTION_REMEDIES, REMEDIES
from pykit import assert_close, on_line, refused, values


@pytest.mark.parametrize("make", [mc.asarray, nn.Parameter])
@pytest.mark.parametrize(
    ("name", "remedy"),
    [("data", "copy_"), ("stop_gradient", "requires_grad"), ("trainable", "requires_grad")],
)
def test_another_librarys_attribute_is_not_set_in_silence(make, name, remedy):
    x = make(values(3))
    with pytest.raises(AttributeError, match=remedy):
        setattr(x, name, True)
    assert not hasattr(x, name)


@pytest.mark.parametrize("name", REMEDIES)
def test_another_librarys_method_is_missing_and_says_what_to_use(name):
    x = mc.ones(3)
    with pytest.raises(AttributeError, match=f"Tensor has no {name}: (use|leave)") as caught:
        getattr(x, name)
    owners = {"x": x, "mc": mc, "dist": dist, "F": nn.functional}
    for owner, path in re.findall(r"\b(x|mc|dist|F)\.([\w.]+)", str(caught.value)):
        assert operator.attrgetter(path)(owners[owner]) is not None
    setattr(x, name, "the user's")
    assert getattr(x, name) == "the user's"


@pytest.mark.parametrize("name", FUNCTION_REMEDIES)
def test_another_librarys_function_is_missing_and_says_what_to_use(name):
    with pytest.raises(AttributeError, match=f"no attribute '{name}': use") as caught:
        getattr(mc, name)
    for path in re.findall(r"\bmc\.([\w.]+)", str(caught.value)):
        assert callable(operator.attrgetter(path)(mc))


def test_a_transpose_that_numpy_and_pytorch_read_differently_is_refused():
    square, cube = mc.asarray(values(3, 3)), mc.ones((2, 3, 4))
    for x, axes in (square, (0, 1)), (square, (-2, -1)), (square, (np.int8(0), -1)), (cube, (1, 2)):
        with refused(ValueError, "transpose", "swapaxes"):
            x.transpose(*axes)
    assert square.transpose(1, 0).tolist() == square.transpose(-1, -2).tolist() == square.T.tolist()
    assert square.transpose((0, 1)).tolist() == square.tolist()
    assert cube.transpose(0, 1, 2).shape == cube.shape


def test_activations_as_modules():
    array = values(5, 3, 2)
    exponentials = np.exp(array)
    assert_close(nn.Tanh()(on_line(array)), np.tanh(array))
    assert_close(nn.Sigmoid()(on_line(array)), exponentials / (1 + exponentials))
    assert_close(nn.Softmax(0)(on_line(array)), exponentials / exponentials.sum(0))
    assert_close(nn.Flatten()(array), array.reshape(5, 6))
    assert nn.Flatten(0, 1)(array).shape == (15, 2)


def test_losses_as_modules():
    logits, target, weight = values(3, 2), np.array([1, 0, 7]), np.array([1, 3], "float32")
    surprise = np.log(np.exp(logits).sum(1, keepdims=True)) - logits
    weighted = nn.CrossEntropyLoss(weight, ignore_index=7)
    assert_close(weighted(on_line(logits), target), (3 * surprise[0, 1] + surprise[1, 0]) / 4)
    assert list(weighted.state_dict()) == ["weight"]
    smoothed = nn.CrossEntropyLoss(reduction="none", label_smoothing=1.0)
    assert_close(smoothed(logits, target % 2), surprise.mean(1))
    assert_close(nn.MSELoss(reduction="sum")(on_line(logits), 3 * logits), (4 * logits**2).sum())


@pytest.mark.parametrize(
    ("op", "call", "ours"),
    [
        ("sum", lambda x: x.sum(dim=0), "axis="),
        ("mean", lambda x: mc.mean(x, 0, keepdim=True), "keepdims="),
        ("concat", lambda x: mc.concat([x, x], dim=1), "axis="),
        ("softmax", lambda x: nn.functional.softmax(x, dim=-1), "axis="),
        ("vector_norm", lambda x: mc.linalg.vector_norm(x, dim=-1), "axis="),
        ("unsqueeze", lambda x: x.unsqueeze(dim=0), "axis="),
        ("permute_dims", lambda x: mc.permute_dims(x, dims=(1, 0)), "axes="),
        ("swapaxes", lambda x: mc.swapaxes(x, dim0=0, dim1=1), "axis1= and axis2="),
        ("flatten", lambda x: x.flatten(start_dim=1), "start_axis="),
        ("Softmax", lambda x: nn.Softmax(dim=1), "axis="),
    ],
)
def test_pytorchs_keyword_is_answered_with_ours(op, call, ours):
    with refused(TypeError, op, f"use {ours}"):
        call(mc.ones((2, 3)))


def test_size_is_a_plain_integer_whose_call_says_what_to_use():
    x = mc.ones((2, 3))
    # Python rewrites an instruction that has run often.
    for _ in range(100):
        for call in lambda: x.size(), lambda: x.size(0):
            with refused(TypeError, "size", "x.shape"):
                call()
        assert (type(x.size), x.size.bit_length(), abs(x.size)) == (int, 3, 6)
    with pytest.raises(AttributeError):
        x.size = 3


def test_another_librarys_module_or_parameter_is_not_left_out_in_silence():
    base = type("Module", (), {"__module__": "torch.nn.modules.module"})
    parameter = type("Parameter", (), {"__module__": "torch.nn.parameter"})
    layer = type("Layer", (), {"parameters": list, "state_dict": dict})
    model = nn.Module()
    for kind in type("Mine", (base,), {}), parameter, layer:
        with pytest.warns(UserWarning, match="Module: child is a .*parameters") as caught:
            model.child = kind()
        assert caught[0].filename == __file__
        assert isinstance(model.child, kind)
    model.compiled = mc.compile(nn.Linear(1, 1))
    with refused(TypeError, "Sequential", "got torch.Module"):
        nn.Sequential(base())
    with refused(TypeError, "add", "torch.Parameter"):
        mc.add(mc.ones(1), parameter())


def test_a_dtype_among_values_is_no_sequence():
    with refused(TypeError, "asarray"):
        mc.asarray(["", np.dtype("U1")])
