"""Calls meshcast.h's functions in the extension, on the same tensors and scope as Python."""

import contextlib
import ctypes as c
import struct
import sys
from unittest import mock

from ckit import prototypes
from meshcast import _api, _c, _errors, _go, _go_core

_library = c.CDLL(_c.__file__)
_library.mc_last_error.restype = c.c_char_p

Handle = c.c_int64


class Value(c.Structure):
    _fields_ = (("kind", c.c_int32), ("count", c.c_int32), ("word", c.c_uint64))


class Call(c.Structure):
    _fields_ = (
        *(("data", c.c_void_p), ("scope", Handle), ("op", Handle), ("attributes", c.c_void_p)),
        *(("args", c.POINTER(Handle)), ("results", c.POINTER(Handle))),
        *(("nargs", c.c_int32), ("nresults", c.c_int32)),
    )


Callback = c.CFUNCTYPE(c.c_int32, c.POINTER(Call))


class Function(c.Structure):
    _fields_ = (
        *(("name", c.c_char_p), ("nresults", c.c_int32), ("nsaved", c.c_int32)),
        *(("forward", Callback), ("backward", Callback)),
        *(("data", c.c_void_p), ("destroy", c.c_void_p)),
    )


def status_of(name, *args):
    """Calls a function, with each tensor's handle in its place."""
    return getattr(_library, name)(
        *(Handle(a._handle) if hasattr(a, "_handle") else a for a in args)
    )


def call(name, *args):
    if status := status_of(name, *args):
        raise _errors.make_error(status, _library.mc_last_error().decode())


def scoped(name, *args):
    call(name, Handle(_c.scope()), *args)


def handles(*tensors):
    return (Handle * len(tensors))(*(t._handle for t in tensors))


def giving(count, function, name, *args):
    """Calls a function whose last parameter takes tensors, and returns those."""
    room = (Handle * count)()
    function(name, *args, room)
    return [_c.adopt(handle) for handle in room]


def counted(name, *args):
    """Is giving for a scoped function that also says how many results there are."""
    room, count = (Handle * 64)(), c.c_int32(64)
    scoped(name, *args, room, c.byref(count))
    return [_c.adopt(handle) for handle in room[: count.value]]


def values(*args):
    """Returns an array of mc_value and its length."""
    address, owner = _c.pack(*args)
    array = (Value * len(args)).from_address(address)
    array.alive = owner, args
    return array, len(array)


def apply(op, *args):
    return counted("mc_apply", op.encode(), *values(*args))


def apply_to_handles(scope, op, *tensors, result):
    """Returns the status of an op inside a callback, whose handles Python does not own."""
    args = (Value * len(tensors))(*(Value(_api.KIND_HANDLE, 0, handle) for handle in tensors))
    return status_of("mc_apply_one", Handle(scope), op.encode(), args, len(args), result)


def result(call, slot):
    return c.byref(call.results.contents, slot * c.sizeof(Handle))


_GENERATED = prototypes(generated=True)
_SCALARS = {"double": c.c_double, "int64_t": c.c_int64, "uint64_t": c.c_uint64, "mc_handle": Handle}
# The records that C has filled and Python has yet to free, by address.
_filled = {}


def _scalar(declaration):
    """Returns the type of a parameter. Flags and enumerations have 32 bits."""
    return c.c_int64 if "*" in declaration else _SCALARS.get(declaration.split()[0], c.c_int32)


def _room_for(parameter):
    """Returns what a result's parameter points at. A record without pointers is filled in place."""
    layout = (vars(_go_core) | vars(_go)).get(parameter.split()[0].removeprefix("mc").upper())
    if isinstance(layout, struct.Struct):
        return c.create_string_buffer(layout.size)
    return _scalar(parameter.replace("*", "", 1))()


def _call_as_declared(name, words):
    parameters = _GENERATED[name]
    args = [
        Value.from_address(word) if parameter.startswith("mc_value ") else _scalar(parameter)(word)
        for parameter, word in zip(parameters, words, strict=False)
    ]
    results = [_room_for(parameter) for parameter in parameters[len(words) :]]
    if status := getattr(_library, name)(*args, *map(c.byref, results)):
        raise _c.take_raised() or _errors.make_error(status, _library.mc_last_error().decode())
    if len(results) == 2:
        assert results[1].value == c.c_int64.from_address(results[0].value - 8).value
    if results and isinstance(results[0], c.Array):
        # Python reads a record as a list of one, whose length comes before it.
        listed = c.create_string_buffer(bytes(c.c_int64(1)) + results[0].raw)
        _filled[address := c.addressof(listed) + 8] = listed
        return address
    return results[0].value if results else 0


@contextlib.contextmanager
def in_place_of_gopy(names):
    """Sends Python's calls of the named functions to the C ABI, and requires that it makes each."""
    uncalled = set(names)

    def redirect(function, *words):
        name = "mc_" + sys._getframe(1).f_code.co_name
        uncalled.discard(name)
        return _call_as_declared(name, words) if name in names else _c.call(function, *words)

    def free(address, gos_own=_c.free):
        if _filled.pop(address, None) is None:
            gos_own(address)

    with (
        mock.patch.object(_go, "call", redirect),
        mock.patch.object(_go_core, "call", redirect),
        mock.patch.object(_c, "free", free),
    ):
        yield
    assert not uncalled, f"nothing calls {sorted(uncalled)}"
