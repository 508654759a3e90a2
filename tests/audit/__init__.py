"""The conversion audit: no entry point may skip the casting layer. Run it with ``make audit``.

It finds the entry points by itself: the op records, the public Python modules, and meshcast.h.
The Go API has the same audit in goapi/. An op record is covered by its Samples. Anything else
that takes tensors fails the audit until a file in cases/ has a case for it::

    from audit import Family, case, indices, reals

    @case(Family.INDEXING, "Tensor.__getitem__")  # the names that it covers
    def rows(x=reals(5, 3), index=indices(5, 4)):  # the tensors; 5 and 7 shard unevenly
        return x[index]  # tensors, arrays or numbers, also in lists and dicts

The case is run dense, and then with each tensor as the only dense one and as the only
distributed one, on a 1-D and a 2-D mesh. Results and gradients must equal the dense run's, the
trace must show a conversion, the policy "error" and a foreign mesh must each raise, and the
tensors must stay as they were. Float tensors are leaves that require a gradient. Let the tensors
meet only in the entry point, or another op's conversion will pass for its own.

On a device, the case is run in those layouts again, and with each tensor in turn on the host. The
results must then be on the device and each gradient on its leaf's, the trace must show the copy,
and the policy "error" must raise.

``case`` takes ``writes="x"`` for an argument that is changed in place, ``meets=False`` for
tensors that never meet in one op, and ``crosses_meshes=True`` where a foreign mesh must give the
dense answer too, as must another device under any policy. With ``follows="- w"``, the second result
is on the device of w, as its gradient would be. If a name's annotations only look as if it took
tensors, list it in ``takes_no_tensors``. Select cases with ``pytest tests/audit -k rows``.
"""

from .registry import Family, case, flags, indices, reals, takes_no_tensors

__all__ = ["Family", "case", "flags", "indices", "reals", "takes_no_tensors"]
