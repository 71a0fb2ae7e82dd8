"""Writes random programs of checkpoints, forks and draws. ask_checkpoints.py runs them."""

import textwrap

DRAWS = (
    "x = dropout(x, 0.3).sin()",
    "x = (x * torch.rand_like(x)).cos()",
    "x = x * torch.randn(8) + x",
    "x = x * torch.empty(8).bernoulli_(0.7) + 1",
    "x = x[torch.randperm(8)].sin()",
    "x = (x.view(2, 4) @ torch.rand(4, 4)).tanh().flatten()",
    "x = x.sin()",
)
STATE = (
    "torch.manual_seed({n})",
    "states.append(torch.get_rng_state())",
    "torch.set_rng_state(states[{n} % len(states)])",
    "seen.append([digest(torch.get_rng_state()), torch.initial_seed()])",
)
DIRECT = (
    "torch.default_generator.manual_seed({n})",
    "torch.default_generator.set_state(states[{n} % len(states)])",
    "seen.append(digest(torch.default_generator.get_state()))",
    "x = x * torch.rand(8, generator=torch.default_generator)",
    "x = x * torch.rand(8, generator=torch.default_generator.clone_state())",
    "x = x * torch.rand(8, generator=torch.Generator().manual_seed({n}))",
)
UNORDERED = ("open_fork()", "open_fork()", "close_fork({n})")
FAILURES = ("fail_if(True)", "fail_if(in_backward())")
BACKWARDS = ("backward(x)", "gradient(x)")
POOLS = tuple(
    f"x = x * {place}(noise)" for place in ("in_old_pool", "in_new_pool", "in_thread")
)
# Nothing tells these whom they draw for, so no fork_rng need reach them.
STRANGERS = ("x = x * behind_a_queue(noise)", "x = x * noise_from_torchscript()")

# A line that ends in a colon gets a body. {f} is a function that has one.
CHECKPOINTS = (
    "x = checkpoint({f}, x, use_reentrant=False)",
    "x = checkpoint({f}, x, use_reentrant=True)",
    "x = checkpoint({f}, x, use_reentrant=False, context_fn=keep_products)",
)
RARER_CHECKPOINTS = (
    "x = checkpoint({f}, x, use_reentrant=False, context_fn=keep_draws)",
    "x = checkpoint({f}, x, use_reentrant={flag}, preserve_rng_state=False)",
    "x = checkpoint_sequential([{f}] * 3, 2, x, use_reentrant={flag})",
    "with set_checkpoint_early_stop(False):",
)
FORKS = (
    "with fork_rng(devices=[]):",
    "with fork_rng():",
    "with fork_rng(devices=[], enabled={flag}):",
)
CATCH = ("with contextlib.suppress(Failure):",)
COMPILES = (
    "x = torch.compile({f}, backend='eager')(x)",
    "x = torch.compile({f}, backend='aot_eager')(x)",
)
IN_POOL = ("x = in_old_pool({f}, x)",)

_REGIONS = 2 * CHECKPOINTS + RARER_CHECKPOINTS
# For each family of programs, its simple statements and those that have a body.
FAMILIES = {
    "checkpoints": (2 * DRAWS + STATE + BACKWARDS, _REGIONS),
    "forks": (DRAWS + 2 * STATE + BACKWARDS, CHECKPOINTS + 2 * FORKS),
    "unordered forks": (DRAWS + STATE + 3 * UNORDERED, CHECKPOINTS + FORKS),
    "exceptions": (2 * DRAWS + STATE + FAILURES, CHECKPOINTS + FORKS + 3 * CATCH),
    "direct use": (DRAWS + STATE + 2 * DIRECT + BACKWARDS, _REGIONS + FORKS),
    "pools": (DRAWS + STATE + 3 * POOLS + BACKWARDS, _REGIONS + FORKS + IN_POOL),
    "strangers": (DRAWS + 2 * STRANGERS, CHECKPOINTS),
    # Not IN_POOL: a fork that a worker leaves open is that worker's alone.
    "everything": (
        DRAWS + STATE + DIRECT + UNORDERED + FAILURES + BACKWARDS + POOLS,
        _REGIONS + FORKS + 2 * CATCH,
    ),
    "compiled": (3 * DRAWS + STATE[:1], 2 * CHECKPOINTS + FORKS[:1]),
}


class _Writer:
    def __init__(self, rng, simple, compound):
        self.rng, self.simple, self.compound = rng, simple, compound
        self.functions = []

    def function(self, *levels):
        body = self.body(*levels)
        name = f"f{len(self.functions)}"
        self.functions.append(f"def {name}(x):\n{body}    return x\n")
        return name

    def body(self, depth, required=()):
        """`required` has, for each level from here down, lines of which one must come."""
        lines = [self.statement(depth) for _ in range(self.rng.randint(1, 3))]
        if required:
            line = self.fill(self.rng.choice(required[0]), depth, required[1:])
            lines.insert(self.rng.randint(0, len(lines)), line)
        return textwrap.indent("".join(lines), "    ")

    def statement(self, depth):
        nests = depth > 0 and self.rng.random() < 0.4
        return self.fill(
            self.rng.choice(self.compound if nests else self.simple), depth
        )

    def fill(self, line, depth, required=()):
        f = self.function(depth - 1, required) if "{f}" in line else None
        body = self.body(depth - 1, required) if line.endswith(":") else ""
        n, flag = self.rng.randrange(9), self.rng.random() < 0.5
        return f"{line.format(f=f, n=n, flag=flag)}\n{body}"


def write_program(family, rng):
    """The source of some functions, and of `program`, which calls them."""
    simple, compound = FAMILIES[family]
    writer = _Writer(rng, simple, compound)
    if family == "compiled":
        order = rng.choice([(COMPILES, CHECKPOINTS)] * 2 + [(compound, COMPILES)])
        main = writer.function(1, order)
    else:
        main = writer.function(3, [compound])
    return "".join(writer.functions) + f"program = {main}\n"
