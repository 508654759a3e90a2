"""Updates over a mix of dense and distributed parameters."""

import meshcast as mc
from audit import Family, case, reals


@case(Family.OPTIMIZERS, "Tensor.__isub__")
def a_step_written_by_hand(w=reals(5, 7), b=reals(7)):
    parameters = [p.detach().requires_grad_() for p in (w, b)]
    mc.tanh(mc.add(*parameters)).sum().backward()
    with mc.no_grad():
        for p in parameters:
            p -= 0.1 * p.grad
    assert [p.placements for p in parameters] == [w.placements, b.placements]
    return parameters
