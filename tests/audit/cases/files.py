"""Tensor files."""

import meshcast as mc
from audit import Family, case, reals
from audit.folder import shared_folder


@case(Family.READING, "mc.save", meets=False, crosses_meshes=True)
def save(x=reals(5, 7), y=reals(7)):
    with shared_folder() as folder:
        mc.save({"x": x, "y": y}, folder / "file")
        return {name: tensor.tolist() for name, tensor in mc.load(folder / "file").items()}
