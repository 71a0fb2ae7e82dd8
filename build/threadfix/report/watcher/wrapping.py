"""Run the watcher's code around torch's, out of sight of both Dynamo and the program."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from .records import Kind, Recorder

End = Callable[[], object]
# Called with the arguments of what it watches. It returns what to call when that ends.
Begin = Callable[..., End | None]


class Wrapper:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def quietly(self, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """Call it with Dynamo off. A failure goes into the report, and not to the program."""
        import torch

        try:
            set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
            prior = set_eval_frame(None)
            try:
                return function(*args, **kwargs) if function else None
            finally:
                set_eval_frame(prior)
        except Exception as error:
            self._recorder.add(Kind.FAILURE, {"errors": [repr(error)]})

    def around(self, function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            end = self.quietly(begin, *args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                if end:
                    self.quietly(end)

        return watched

    def inside(self, manager: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
        """For a context manager: begin once it is entered, and end before it is left."""

        @contextmanager
        @functools.wraps(manager)
        def watched(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with manager(*args, **kwargs) as value:
                end = self.quietly(begin, *args, **kwargs)
                try:
                    yield value
                finally:
                    self.quietly(end)

        return watched


def hide(skip_code: Callable[[CodeType], object], code: CodeType) -> None:
    """Keep Dynamo from compiling a function, and those defined in it, when it is on."""
    skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            hide(skip_code, constant)
