"""What Dynamo can trace with fullgraph=True: {what: "traced: VALUE" or "failed: WHY"}."""

import inspect
import os
import re
import sys
import tempfile
import types

import torch
from ask_names import config_modules
from torch._dynamo import trace_rules
from torch._dynamo.variables import SkipFunctionVariable

_PLAIN = (bool, int, float, str, type(None))
_CONFIG_FIELDS = ("alias", "deprecated", "justknob", "hide")


def _show(value):
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_show, value))}]"
    return repr(value) if type(value) in (bool, type(None)) else type(value).__name__


def _trace(expression, **scope):
    """Each expression is in a function of its own, as in a user's code."""
    program = types.ModuleType(f"program{len(sys.modules)}")
    sys.modules[program.__name__] = program
    vars(program).update(scope, torch=torch)
    source = f"def function(x):\n    return x + 1, {expression}"
    # Functions with no real file share one wrapper, and so one recompile limit.
    exec(compile(source, __file__, "exec"), vars(program))
    compiled = torch.compile(program.function, backend="eager", fullgraph=True)
    try:
        return f"traced: {_show(compiled(torch.ones(2))[1])}"
    except BaseException as error:
        return f"failed: {type(error).__name__}: {str(error).strip()[:200]!r}"


def _argument(parameter):
    """Source for a value that is likely to suit the parameter."""
    about = f"{parameter.name} {parameter.annotation}"
    for pattern, source in (
        (r"^(fn|func|f)\b|Callable", "torch.sin"),
        (r"^(mod|model|module)\b|Module", "layer"),
        (r"Tensor", "x"),
        (r"\bbool\b", "False"),
        (r"\b(int|float)\b", "1"),
        (r"\bstr\b|device", "'cpu'"),
        (r"^args\b|[Ll]ist|[Tt]uple|Sequence", "(x,)"),
        (r"^kwargs\b|[Dd]ict", "{}"),
    ):
        if re.search(pattern, about):
            return source
    return "x"


def _public_calls(module):
    for name, value in sorted(vars(module).items()):
        own = inspect.isfunction(value) and value.__module__ == module.__name__
        # Libraries call the private predicates too, such as _is_compiling().
        public = not name.startswith("_") or name.startswith("_is_")
        # Only stock is asked. What it refuses by rule need not be tried.
        if own and public and trace_rules.lookup(value) is not SkipFunctionVariable:
            arguments = [
                f"{p.name}={_argument(p)}" if p.kind is p.KEYWORD_ONLY else _argument(p)
                for p in inspect.signature(value).parameters.values()
                if p.default is p.empty
                and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            yield f"module.{name}({', '.join(arguments)})"


def _config_reads(module):
    """One tuple for all the entries that are of one kind, and so take the same path."""
    kinds = {}
    for key, entry in module._config.items():
        if type(entry.default) in _PLAIN or getattr(entry, "alias", None):
            fields = [getattr(entry, field, None) for field in _CONFIG_FIELDS]
            kinds.setdefault(tuple(map(bool, fields)), []).append(key)
    return kinds.values()


def survey(module_name):
    """Traces calls of a module's functions, and reads of its flags or its config."""
    if (module := sys.modules.get(module_name)) is None:
        return {}
    if module_name in config_modules():
        groups, calls = _config_reads(module), []
    else:
        flags = [name for name, value in vars(module).items() if type(value) is bool]
        groups, calls = [sorted(set(flags) - {"TYPE_CHECKING"})], _public_calls(module)
    reads = [
        f"[{', '.join(f'module.{n}' for n in names)}]" for names in groups if names
    ]
    return trace_each(module_name, [*reads, *calls])


def survey_all(module_names):
    return {name: survey(name) for name in module_names}


def trace_all(expressions_by_module):
    return {name: trace_each(name, e) for name, e in expressions_by_module.items()}


def trace_each(module_name, expressions):
    scope = {"module": sys.modules[module_name], "layer": torch.nn.Linear(2, 2)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # A function may take "cpu" for the name of a file.
        outcomes = {source: _trace(source, **scope) for source in expressions}
    if expressions:
        control = _trace("None")
        assert control == "traced: None", (
            f"after {module_name}, nothing traces: {control}"
        )
    return outcomes


def configs():
    return list(config_modules())


def idioms():
    """Calls that only reach a touched module on their way."""
    import torch.distributed._functional_collectives as collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=2)
    scope = {"collectives": collectives, "layer": torch.nn.Linear(2, 2)}
    expressions = [
        "collectives.all_reduce(x, 'sum', torch.distributed.group.WORLD)",
        "torch.distributed.all_reduce(x)",
        "layer(x)",
        "torch.nn.Module.__call__(layer, x)",
        "torch.func.functional_call(layer, dict(layer.named_parameters()), (x,))",
        "torch.func.grad(torch.sum)(x)",
        "torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))",
        "torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)",
        "torch.compile(layer, backend='eager')(x)",
        "torch.nn.functional.dropout(x)",
    ]
    return {expression: _trace(expression, **scope) for expression in expressions}
