"""Runs a batch through a pipeline's stages, in micro-batches."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

from .. import _api, _go
from .._errors import wrong_type
from .._mesh import ProcessMesh
from .._tensor import Tensor, as_tensor
from ._batches import mapped, tensors_in

STEP = "Pipeline.step"
_REHEARSAL = (
    "This was the pipeline's rehearsal on the whole batch, in which whatever depends on the "
    "weights has no value, and reads as 0. With exact=False there is none."
)


class StageStart:
    """The hook before the module that starts a stage. In a copy of the model, it does nothing."""

    def __init__(self, handle: _api.Handle | None = None, stage: int = 0) -> None:
        self._handle, self._stage = handle, stage

    def __call__(self, _: object, args: tuple[Any, ...]) -> Any:
        if self._handle is not None:
            _go.pipeline_enter(self._handle, self._stage)

    def __reduce__(self) -> tuple[Any, ...]:
        return StageStart, ()


class Step:
    """One call of ``Pipeline.step``. Go has its threads take turns, so that only one ever runs."""

    hook = StageStart

    def __init__(self, handle: _api.Handle, loss_fn: Callable[..., Any], batch: Any) -> None:
        self.handle, self.loss_fn, self.batch = handle, loss_fn, batch
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []

    @staticmethod
    def cut(model: Any, mesh: ProcessMesh | None, options: _go.PipelineOptions) -> _api.Handle:
        modules = [
            _go.PipelineModule(name, list(module.parameters(recurse=False)))
            for name, module in model.named_modules(remove_duplicate=False)
        ]
        return _go.pipeline_new(modules, mesh, options)

    def value_of(self, given: Any) -> Tensor:
        return as_tensor(STEP, "a tensor of the batch", given)

    def loss_of(self, microbatch: int, pieces: Sequence[Any]) -> Any:
        rest = iter(pieces)
        return self.loss_fn(*mapped(self.batch, lambda _: next(rest)))

    def run(self, backward: Callable[[object], tuple[()]] | None = None) -> Any:
        """A library that keeps its own graph has backward do each task after the forward ones."""
        try:
            return _go.pipeline_step(
                self.handle,
                [self.value_of(each) for each in tensors_in(self.batch)],
                _api.callback(self._start),
                None if backward is None else _api.callback(backward),
            )
        except BaseException as error:
            failure = error
        finally:
            for thread in self._threads:
                thread.join()
        # Go knows only that the function failed. Any later error is a micro-batch's cancellation.
        try:
            raise self._errors[0] if self._errors else failure
        finally:
            del failure
            self._errors.clear()

    def _start(self, _: object) -> tuple[()]:
        arguments = self._work, _go.pipeline_task(self.handle).microbatch
        thread = threading.Thread(target=contextvars.copy_context().run, args=arguments)
        thread.start()
        self._threads.append(thread)
        return ()

    def _work(self, microbatch: int) -> None:
        def body(pieces: Sequence[Tensor]) -> list[Tensor]:
            if not isinstance(loss := self.loss_of(microbatch, pieces), Tensor):
                raise wrong_type(STEP, "the result of loss_fn", "a tensor", loss)
            return [loss]

        try:
            _go.pipeline_work(self.handle, _api.callback(body))
        except BaseException as error:
            if microbatch < 0 and isinstance(error, Exception) and "exact=False" not in str(error):
                error.add_note(_REHEARSAL)
            if not _is_cancellation(error):
                self._errors.append(error)


def _is_cancellation(error: BaseException) -> bool:
    return "the step has failed in another micro-batch" in str(error)
