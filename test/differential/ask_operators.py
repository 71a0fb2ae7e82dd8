"""Random operators in a process that has forked the generator, and so watches its draws."""

import contextlib
import functools
import threading
import warnings

import torch
from ask_checkpoints import digest
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

# x is a 4 by 4 tensor of numbers between 0 and 1.
CALLS = """
torch.rand(3, dtype=torch.bfloat16)
torch.randn(17, dtype=torch.complex64)
torch.rand(0)
torch.rand(2, 3, out=x)
torch.randn(2, generator=torch.default_generator)
torch.randn(2, generator=torch.Generator().manual_seed(1))
torch.rand(2, generator=None, requires_grad=True)
torch.rand(2, device="meta")
torch.randint(-2**62, 2**62, (3,))
torch.randint(5, 5, (3,))
torch.randint_like(x, 9, dtype=torch.uint8)
torch.randn_like(x.view(1, 4, 2, 2), memory_format=torch.channels_last)
torch.randperm(9, dtype=torch.int16)
x.long().random_(-2**63, None)
x.to(torch.uint64).random_()
x.bool().random_(0, 3)
x.T.uniform_(-1, 1)
x.uniform_(1, 0)
x.long().uniform_()
x[:1].expand(4, 4).normal_()
x.cfloat().conj().normal_()
x._neg_view().uniform_()
x.requires_grad_().normal_()
(x.requires_grad_() * 2).exponential_(2)
x.normal_(float("nan"), float("inf"))
x.half().cauchy_().log_normal_().geometric_(0.2)
x.refine_names("a", "b").normal_()
x.refine_names("a", "b").bernoulli()
torch.normal(x.refine_names("a", "b"), 1.0)
x.to_sparse().normal_()
x.to_sparse_csr().normal_()
torch.nested.nested_tensor([x, x[:2]]).normal_()
F.dropout(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
x.as_subclass(Subclass).uniform_()
torch.bernoulli(x.as_subclass(Subclass))
torch.nn.Parameter(x).data.normal_()
torch.normal(x, x[0])
torch.normal(x, x[0, :3])
torch.normal(0.0, x, out=torch.empty(0))
torch.normal(x, -1.0)
torch.normal(2, 3, (2, 2))
x.bernoulli_(torch.tensor(0.5))
torch.bernoulli(x, 0.5)
torch.bernoulli(x + 1)
torch.bernoulli(torch._efficientzerotensor(3))
torch.multinomial(x, 2)
torch.multinomial(x, 9, replacement=True)
torch.multinomial(x, 9)
torch.poisson(x * 9)
torch.binomial(x * 0 + 9, x)
F.dropout(x.requires_grad_(), 0.5)
F.dropout(x, 0.5, inplace=True)
F.dropout(x, 0.0)
F.dropout1d(x)
F.alpha_dropout(x, training=True)
F.feature_alpha_dropout(x, training=True)
torch.native_dropout(x, 0.5, True)
F.rrelu(x.requires_grad_() - 0.5, training=True)
F.rrelu(x - 0.5, training=True, inplace=True)
F.rrelu(x - 0.5)
F.gumbel_softmax(x, hard=True)
F.fractional_max_pool2d(x[None], 2, output_size=2)
F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)
F.scaled_dot_product_attention(*[x[None, None]] * 3)
torch.nn.LSTM(4, 2, 2, dropout=0.5)(x)
torch.nn.TransformerEncoderLayer(4, 2, 4)(x)
torch.nn.init.trunc_normal_(x)
torch.nn.init.orthogonal_(x)
torch.nn.init.sparse_(x, 0.5)
torch.svd_lowrank(x, 2)
torch.quasirandom.SobolEngine(2, scramble=True).draw(2)
list(torch.utils.data.DataLoader(range(6), 2, shuffle=True))
torch.distributions.Gamma(x.requires_grad_(), 1).rsample()
torch.distributions.Dirichlet(x).sample()
torch.distributions.Categorical(x).sample((2,))
torch.distributions.StudentT(x + 1).sample()
""".strip().splitlines()


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        _heard.append(getattr(function, "__name__", ""))
        return super().__torch_function__(function, types, args, kwargs)


class _DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        _heard.append(str(function))
        return function(*args, **(kwargs or {}))


class _FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        _heard.append(getattr(function, "__name__", ""))
        return function(*args, **(kwargs or {}))


_heard = []  # What modes, subclasses and tracers are shown of a call.


def _inside(make_context):
    def run(call, x):
        with make_context():
            return call(x)

    return run


def _traced(call, x):
    graph = make_fx(call)(x).graph
    _heard.extend(str(node.target) for node in graph.nodes)


def _with_torchscript(call, x):
    traced = torch.jit.trace(lambda x: call(x), x, check_trace=False)
    _heard.extend(node.kind() for node in traced.graph.nodes())
    return traced(x.detach())


def _with_tangent(call, x):
    return torch.func.jvp(call, (x,), (torch.ones(4, 4),))


def _batched(randomness):
    return lambda call, x: torch.vmap(call, randomness=randomness)(torch.stack([x, x]))


PLACES = {
    "plainly": _inside(contextlib.nullcontext),
    "in a fork": _inside(torch.random.fork_rng),
    "in a checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "in inference mode": _inside(torch.inference_mode),
    "in autocast": _inside(lambda: torch.autocast("cpu")),
    "in a dispatch mode": _inside(_DispatchMode),
    "in a function mode": _inside(_FunctionMode),
    "in fake mode": _inside(lambda: FakeTensorMode(allow_non_fake_inputs=True)),
    "in vmap, different": _batched("different"),
    "in vmap, same": _batched("same"),
    "in jvp": _with_tangent,
    "functionalized": lambda call, x: torch.func.functionalize(call)(x),
    "in make_fx": _traced,
    "in jit.trace": _with_torchscript,
}

# By type, for the arguments that have no default. Operators that refuse them must do so alike.
_GUESSES = {
    "Tensor": "x.clone()",
    "List[Tensor]": "[x.clone()]",
    "List[int]": "[4, 4]",
    "int": "3",
    "Optional[int]": "9",
    "float": "0.5",
    "number": "0.5",
    "bool": "True",
}


def _every_operator():
    """A call of each overload that takes a generator."""
    for schema in sorted(torch._C._jit_get_all_schemas(), key=str):
        if schema.name.startswith("aten::") and "Generator? " in str(schema):
            arguments = [
                f"{a.name}=" * a.kwarg_only + _GUESSES.get(str(a.type), "None")
                for a in schema.arguments
                if not a.has_default_value()
            ]
            packet, overload = schema.name[6:], schema.overload_name or "default"
            operator = (
                f"getattr(torch.ops.aten.{packet}, {overload!r})"  # One is "from".
            )
            yield f"{operator}({', '.join(arguments)})"


def _describe(value, x):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    found = [type(value).__name__, str(value.dtype), value.is_conj(), value is x]
    found += [type(value.grad_fn).__name__, value.is_inference() or value._version]
    if is_fake(value):
        return [*found, [*value.shape]]
    if value.is_nested:
        with torch.inference_mode(value.is_inference()):
            return [*found, digest(value.values())]
    found.append(str(getattr(value, "names", "")))
    if any(getattr(value, "names", ())):
        value = value.rename(None)
    with torch.inference_mode(value.is_inference()):
        value = value.to_dense().resolve_conj().resolve_neg()
    has_numbers = value.is_cpu and value.numel()
    return [*found, [*value.shape], [*value.stride()], has_numbers and digest(value)]


def _observe(place, call):
    x = torch.linspace(0.1, 0.9, 16).view(4, 4).clone()
    torch.default_generator.manual_seed(0)
    _heard.clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = place(call, x)
        except Exception as error:
            text = str(error).partition(".py:")[0]  # Patches move the lines.
            result = f"raised {type(error).__name__}: {text[:60]}"
    return {
        "heard": _heard[:],
        "result": [_describe(leaf, x) for leaf in tree_leaves(result)],
        "warnings": [f"{w.category.__name__}: {str(w.message)[:60]}" for w in warned],
        "generator": digest(torch.default_generator.get_state()),
    }


def run(idle_thread):
    if idle_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with torch.random.fork_rng():
        pass
    names = {"torch": torch, "F": torch.nn.functional, "Subclass": Subclass}
    found, places = {}, [*PLACES]
    for sources, where in ((CALLS, places), (_every_operator(), places[:3])):
        for source in sources:
            call = eval(f"lambda x: {source}", names)
            for place in where:
                for aspect, seen in _observe(PLACES[place], call).items():
                    found[f"{source} {place}, {aspect}"] = seen
    return found
