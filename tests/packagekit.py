"""Finds the package's modules. It makes no mesh, so a job of any size can import it."""

import pkgutil

import meshcast as mc


def module_names():
    """Leaves out meshcast.torch's, which need PyTorch."""
    found = pkgutil.walk_packages(mc.__path__, "meshcast.")
    return [each.name for each in found if not each.name.startswith("meshcast.torch")]
