"""
Programs that users write every day: {family: {name: a function that makes the callable}}.

Each callable takes a 2 by 4 tensor. Dynamo reads many of these objects in its own way,
which is not always how a guard reads them.
"""

import argparse
import collections
import dataclasses
import enum
import functools
import types
import weakref

import numpy
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


def _net():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def _changed(change, *args, **kwargs):
    """A network whose first layer is given to `change`."""

    def make():
        net = _net()
        change(net[0], *args, **kwargs)
        return lambda x: net(x.sin()).cos()

    return make


def _before(layer, **options):
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_pre_hook(lambda module, args: args[0] * 2, **options)


def _after(layer, **options):
    layer.register_forward_hook(lambda module, args, y: y + 1)
    layer.register_forward_hook(lambda module, *rest: rest[-1] * 2, **options)


def _with_one_removed(layer):
    handle = layer.register_forward_hook(lambda module, args, y: y - 1)
    _after(layer, prepend=True)
    handle.remove()


def _recording(layer):
    seen = {}
    layer.register_forward_hook(lambda module, args, y: seen.update(last=y.detach()))


def _once(layer):
    handle = layer.register_forward_pre_hook(lambda module, args: handle.remove())


def _backward(layer, **options):
    layer.register_full_backward_hook(lambda module, given, wanted: None)
    layer.register_full_backward_hook(lambda module, given, wanted: None, **options)


def _on_the_compiled_module():
    _after(net := _net(), prepend=True)
    return net


HOOKS = {
    "before": _changed(_before),
    "before, prepended": _changed(_before, prepend=True),
    "after": _changed(_after),
    "after, prepended": _changed(_after, prepend=True),
    "prepended, with keywords": _changed(_after, prepend=True, with_kwargs=True),
    "prepended, always called": _changed(_after, prepend=True, always_call=True),
    "prepended, one removed": _changed(_with_one_removed),
    "prepended to the compiled module": _on_the_compiled_module,
    "that records": _changed(_recording),
    "that removes itself": _changed(_once),
    "backward": _changed(_backward),
    "backward, prepended": _changed(_backward, prepend=True),
    "on a weight": _changed(lambda layer: layer.weight.register_hook(torch.neg)),
}


def _reading(make, read):
    def make_program():
        value = make()

        def program(x):
            return read(x, value)

        return program

    return make_program


def _in_order(x, values):
    for value in values:
        x = x * 2 + value
    return x


def _by_values(x, mapping):
    return _in_order(x, mapping.values())


def _by_key(x, mapping):
    return x * mapping["a"] + len(mapping) + ("z" in mapping)


def _moved(kind=collections.OrderedDict):
    mapping = kind(a=1, b=2, c=3)
    mapping.move_to_end("c", last=False)
    return mapping


class _Outputs(collections.OrderedDict):
    def __getitem__(self, key):
        return dict(self.items())[key]


class _Doubling(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class _WithDefault(dict):
    def __missing__(self, key):
        return 7


class _Backwards(list):
    def __iter__(self):
        return iter(self[::-1])


class _Squares(collections.abc.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return [0, 1, 4][index]


def _layers():
    return {"b": nn.Linear(4, 4), "a": nn.Tanh()}


def _through(x, layers):
    for layer in layers:
        x = layer(x)
    return x


def _inserted(kind):
    layers = kind(*_layers().values())
    layers.insert(0, nn.ReLU())
    return layers


_MAPPINGS = {
    "OrderedDict": lambda: collections.OrderedDict(b=1, a=2),
    "OrderedDict, reordered": _moved,
    "OrderedDict's subclass, reordered": lambda: _moved(_Outputs),
    "dict with __getitem__": lambda: _Doubling(a=1, b=2),
    "dict with __missing__": lambda: _WithDefault(b=2),
    "defaultdict": lambda: collections.defaultdict(int, b=2),
    "Counter": lambda: collections.Counter("abb"),
    "ChainMap": lambda: collections.ChainMap({"b": 1}, {"a": 2}),
    "UserDict": lambda: collections.UserDict(a=1),
    "mapping proxy": lambda: types.MappingProxyType(_moved()),
    "ParameterDict": lambda: nn.ParameterDict({"b": torch.ones(4), "a": torch.ones(4)}),
}
_ITERABLES = {
    "list with __iter__": lambda: _Backwards([1, 2]),
    "Sequence": _Squares,
    "UserList": lambda: collections.UserList([1, 2]),
    "deque": lambda: collections.deque([1, 2, 3], maxlen=2),
    "namedtuple": lambda: collections.namedtuple("Pair", "a b")(1, 2.5),
    "set": lambda: {3, 1, 2},
    "frozenset": lambda: frozenset({3, 1}),
    "range": lambda: range(1, 5, 2),
    "Size": lambda: torch.Size([2, 3]),
    "keys": lambda: {2: 0, 1: 0}.keys(),
    "array": lambda: numpy.ones((2, 4), "float32"),
    "ParameterList": lambda: nn.ParameterList([torch.ones(4)]),
}
CONTAINERS = {
    **{f"{name}, by key": _reading(m, _by_key) for name, m in _MAPPINGS.items()},
    **{f"{name}, in order": _reading(m, _by_values) for name, m in _MAPPINGS.items()},
    **{name: _reading(make, _in_order) for name, make in _ITERABLES.items()},
    "ModuleDict": _reading(
        lambda: nn.ModuleDict(_layers()), lambda x, layers: _through(x, layers.values())
    ),
    "ModuleList": _reading(lambda: _inserted(lambda *a: nn.ModuleList(a)), _through),
    "Sequential, sliced": _reading(
        lambda: _inserted(nn.Sequential), lambda x, layers: layers[:2](x)
    ),
}


class _Plain:
    def __init__(self):
        self.scale, self.sizes, self.kind = 2, [1, 2], "gelu"


class _Renaming(_Plain):
    """As transformers' configs do."""

    attribute_map = {"scale": "hidden_size"}

    def __init__(self):
        super().__init__()
        self.hidden_size = 3

    def __getattribute__(self, name):
        renamed = super().__getattribute__("attribute_map").get(name, name)
        return super().__getattribute__(renamed)


class _Converting(_Plain):
    def __getattribute__(self, name):
        value = object.__getattribute__(self, name)
        return value * 2 if name in ("scale", "sizes") else value


class _Defaulting(_Plain):
    def __init__(self):
        super().__init__()
        self.scale = None

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        return 2 if name == "scale" and value is None else value


class _Delegating:
    def __init__(self):
        self.inner = _Plain()

    def __getattr__(self, name):
        return getattr(self.inner, name)


class _AttributeDict(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Properties:
    scale = property(lambda self: 1 + 1)
    sizes = property(lambda self: [1, 2])
    kind = property(lambda self: "GELU".lower())


class _Cached:
    scale = functools.cached_property(lambda self: 2)
    sizes = functools.cached_property(lambda self: [1, 2])
    kind = "gelu"


class _Field:
    def __get__(self, instance, owner):
        return [1, 2]


class _Described:
    scale, sizes, kind = 2, _Field(), "gelu"


class _Slotted:
    __slots__ = ("scale", "sizes", "kind")
    __init__ = _Plain.__init__


class _Kind(str, enum.Enum):
    GELU = "gelu"


class _Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = _Plain()

    def __getattr__(self, name):
        return getattr(self.config, name)


def _dataclass(**options):
    return dataclasses.make_dataclass("Config", [*_FIELDS], **options)(**_FIELDS)


def _module():
    vars(module := types.ModuleType("settings")).update(_FIELDS)
    return module


def _configured(x, config):
    x = _in_order(x * config.scale, config.sizes) + getattr(config, "shift", 0)
    return nn.functional.gelu(x) if config.kind == "gelu" else x


_FIELDS, _KEPT = vars(_Plain()), _Plain()
_CONFIGS = {
    "plain object": _Plain,
    "__getattribute__ that renames": _Renaming,
    "__getattribute__ that converts": _Converting,
    "__getattribute__ with a default": _Defaulting,
    "__getattr__": _Delegating,
    "__getattr__ of a dict": lambda: _AttributeDict(_FIELDS),
    "__getattr__ of a module": _Wrapper,
    "properties": _Properties,
    "cached properties": _Cached,
    "descriptor": _Described,
    "slots": _Slotted,
    "class": lambda: _Described,
    "dataclass": _dataclass,
    "frozen dataclass": lambda: _dataclass(frozen=True),
    "namedtuple": lambda: collections.namedtuple("Config", _FIELDS)(**_FIELDS),
    "argparse": lambda: argparse.Namespace(**_FIELDS),
    "enum and NumPy": lambda: types.SimpleNamespace(
        scale=numpy.float32(2), sizes=(numpy.int64(1),), kind=_Kind.GELU
    ),
    "Python module": _module,
    "weak proxy": lambda: weakref.proxy(_KEPT),
}
CONFIGS = {name: _reading(make, _configured) for name, make in _CONFIGS.items()}


class _Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def _parametrize(layer, times=1):
    for _ in range(times):
        parametrize.register_parametrization(layer, "weight", _Symmetric())


def _cached(x, net):
    with parametrize.cached():
        return net(net(x))


def _tied():
    net = _net()
    net[2].weight = net[0].weight
    return net


PARAMETRIZATIONS = {
    "of the user's": _changed(_parametrize),
    "two on one weight": _changed(_parametrize, 2),
    "cached": _reading(_changed(_parametrize), _cached),
    "weight_norm": _changed(parametrizations.weight_norm),
    "spectral_norm": _changed(parametrizations.spectral_norm),
    "orthogonal": _changed(parametrizations.orthogonal),
    "weight_norm by a hook": _changed(nn.utils.weight_norm),
    "spectral_norm by a hook": _changed(nn.utils.spectral_norm),
    "pruned": _changed(prune.l1_unstructured, "weight", 0.5),
    "tied weights": _tied,
    "batch norm": lambda: nn.Sequential(_net(), nn.BatchNorm1d(4)),
    "transformer layer": lambda: nn.TransformerEncoderLayer(4, 2, 4),
}

FAMILIES = {
    "hooks": HOOKS,
    "containers": CONTAINERS,
    "configs": CONFIGS,
    "parametrizations": PARAMETRIZATIONS,
}
