"""Tensor files."""

import meshcast as mc
from audit import Family, case, reals
from audit.folder import shared_folder
from meshcast import dist


@case(Family.READING, "mc.save", meets=False, crosses_meshes=True)
def save(x=reals(5, 7), y=reals(7)):
    with shared_folder() as folder:
        mc.save({"x": x, "y": y}, folder / "file")
        return {name: tensor.tolist() for name, tensor in mc.load(folder / "file").items()}


@case(Family.READING, "dist.save_state_dict", meets=False, crosses_meshes=True)
def save_state_dict(x=reals(5, 7), y=reals(7)):
    with shared_folder() as folder:
        dist.save_state_dict({"x": x, "y": y}, folder)
        return {name: tensor.tolist() for name, tensor in mc.load(folder).items()}


@case(Family.READING, "dist.load_state_dict", meets=False, crosses_meshes=True)
def load_state_dict(x=reals(5, 7), y=reals(7)):
    with shared_folder() as folder:
        dist.save_state_dict({"x": reals(5, 7)(8), "y": reals(7)(9)}, folder)
        state = {"x": x.detach(), "y": y.detach()}
        dist.load_state_dict(state, folder, random_state=False)
        return {name: tensor.tolist() for name, tensor in state.items()}
