"""Read the value that a guard's source names, without running any of the program's code."""

import ast
import inspect
import types
from typing import Any

import torch


_NATIVE_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(inspect.ArgInfo.args),  # A namedtuple's field.
)


def read_statically(source: ast.expr, scope: dict[str, Any]) -> Any:
    """It follows only attributes and constant subscripts, and raises on anything else."""
    if isinstance(source, ast.Name):
        return scope[source.id]
    if isinstance(source, ast.Subscript):
        base, key = read_statically(source.value, scope), ast.literal_eval(source.slice)
        for kind in (list, tuple):
            if issubclass(type(base), kind):
                return kind.__getitem__(base, key)
        return dict.get(base, key)
    if not isinstance(source, ast.Attribute):
        raise TypeError("not a plain source")
    base = read_statically(source.value, scope)
    value = inspect.getattr_static(base, source.attr, None)
    if type(value) in _NATIVE_DESCRIPTORS:
        return value.__get__(base)  # type: ignore[union-attr]
    if value is None and issubclass(type(base), torch.nn.Module):
        members = {**base._parameters, **base._buffers, **base._modules}
        return members[source.attr]
    return value
