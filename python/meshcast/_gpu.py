"""Opt-ins for speed on a GPU."""

from __future__ import annotations

from . import _api, _go


def set_gpu_options(*, tf32: bool | None = None, flash_attention: bool | None = None) -> None:
    """Sets options of the whole process, for the ops that are called from now on. None keeps one.

    ``tf32`` lets float32 products round their operands to 10 bits of mantissa, and so use the
    tensor cores. ``flash_attention`` has cuDNN compute the attentions that it can: those of 16-bit
    floats with no dropout, no mask but the causal one, and a width that is a multiple of 8, up
    to 128. Both are off, unless ``MESHCAST_TF32`` or ``MESHCAST_FLASH_ATTENTION`` is 1.
    """
    given = [(_go.set_tf32, "tf32", tf32)]
    given += [(_go.set_flash_attention, "flash_attention", flash_attention)]
    checked = {
        setter: _api.flag("set_gpu_options", name, value)
        for setter, name, value in given
        if value is not None
    }
    for setter, on in checked.items():
        setter(on)


def get_gpu_options() -> dict[str, bool]:
    """Returns the options that are in force, as keywords for ``set_gpu_options``."""
    return _go.get_gpu_options()._asdict()
