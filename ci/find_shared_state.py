#!/usr/bin/env python3
"""List the places where PyTorch's compiler changes state that all threads share.

The source is read, never imported, so any release can be reviewed from an unpacked
wheel, a site-packages folder or a checkout. A finding is a place to look, not a fault.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PACKAGES = (
    "fx",
    "_dynamo",
    "_functorch",
    "_inductor",
    "_export",
    "export",
    "_higher_order_ops",
    "compiler",
)
CONFIG = re.compile(r"(^|[._])config\.")
PATCHERS = re.compile(r"(^|\.)(mock\.)?patch(\.object|\.dict)?$")
NATIVE_SETTERS = re.compile(
    r"(^|\.)_C\.(\w+\.)*_?(set|unset|push|pop|enable|disable)_\w+$"
    r"|(^|\.)(set_rng_state(_all)?|manual_seed(_all)?|fork_rng|preserve_rng_state)$"
    r"|^(np\.|numpy\.)?random\.(seed|set_?state)$"
    r"|^torch\.(set_default_\w+|use_deterministic_algorithms|set_num_threads)$"
    r"|^torch\.backends\.(\w+\.)*(_?set_\w+|flags)$"
    r"|^(sys\.set\w+|os\.chdir|gc\.(disable|enable|set_threshold)|warnings\.catch_warnings)$"
    r"|^set_(skip_guard_eval_unsafe|eval_frame_\w+|fullgraph_\w+)$"
)


@dataclass(frozen=True, order=True)
class Finding:
    kind: str
    path: str
    function: str
    target: str
    line: int

    @property
    def identity(self) -> tuple[str, ...]:
        """What stays the same when a release only moves the code up or down."""
        return self.kind, self.path, self.function, self.target


def dotted(node: ast.expr) -> str:
    """`a.b.c` for a chain of attributes on a name, else the empty string."""
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope, down to but not inside the functions and classes it defines."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from own_nodes(child)


def shared_names(scope: ast.AST, inherited: set[str]) -> set[str]:
    """The names that, inside a scope, stand for an object that every thread can reach."""
    names = set(inherited)
    nodes = list(own_nodes(scope))
    assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    if isinstance(scope, ast.Module):
        names |= assigned
    else:
        names -= assigned | {n.arg for n in nodes if isinstance(n, ast.arg)}
        names.add("cls")
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ClassDef) and isinstance(scope, ast.Module):
            names.add(node.name)
        elif isinstance(node, ast.Global):
            names.update(node.names)
    return names


def classify(node: ast.AST, shared: set[str], rebound: set[str]) -> tuple[str, str] | None:
    """The kind and the target of the change that a node makes to shared state, if any."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in rebound:
        return "global", node.id
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, (ast.Store, ast.Del)):
        target = dotted(node)
        if target.partition(".")[0] in shared:
            return "config" if CONFIG.search(target) else "attribute", target
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, (ast.Store, ast.Del)):
        target = dotted(node.value)
        return ("native", target) if target in ("os.environ", "sys.modules") else None
    if isinstance(node, ast.Call):
        callee = dotted(node.func)
        if NATIVE_SETTERS.search(callee):
            return "native", callee
        patches = PATCHERS.search(callee) and not CONFIG.search(callee)
        if node.args and (patches or callee in ("setattr", "delattr")):
            owner = dotted(node.args[0])
            if isinstance(node.args[0], ast.Constant) or owner.partition(".")[0] in shared:
                target = ".".join(ast.unparse(arg).strip("'") for arg in node.args[:2])
                return "config" if CONFIG.search(target) else "attribute", target
    return None


def scan_scope(scope: ast.AST, path: str, name: str, inherited: set[str]) -> Iterator[Finding]:
    shared = inherited if isinstance(scope, ast.ClassDef) else shared_names(scope, inherited)
    nodes = list(own_nodes(scope))
    rebound = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    # Module and class bodies run once, under the import lock.
    runs_later = isinstance(scope, (ast.FunctionDef, ast.AsyncFunctionDef))
    for node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield from scan_scope(node, path, f"{name}.{node.name}".lstrip("."), shared)
        elif (
            runs_later and isinstance(node, ast.expr) and (found := classify(node, shared, rebound))
        ):
            yield Finding(found[0], path, name, found[1], node.lineno)


def scan(root: Path) -> list[Finding]:
    """One finding for each target that a function changes, at its first line."""
    if not (root / "torch" / "fx").is_dir():
        sys.exit(f"error: {root} has no torch/fx folder.\nGive the folder that holds torch/.")
    first: dict[tuple[str, ...], Finding] = {}
    for package in PACKAGES:
        for file in (root / "torch" / package).rglob("*.py"):
            try:
                tree = ast.parse(file.read_bytes())
            except SyntaxError as error:
                sys.exit(f"error: cannot parse {file}: {error}.\nRun this with a newer Python.")
            for finding in scan_scope(tree, file.relative_to(root).as_posix(), "", set()):
                first.setdefault(finding.identity, finding)
    return sorted(first.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder that holds torch/")
    parser.add_argument("--since", type=Path, metavar="ROOT", help="omit what this tree has too")
    args = parser.parse_args()
    known = {finding.identity for finding in scan(args.since)} if args.since else set()
    for found in scan(args.root):
        if found.identity not in known:
            print(f"{found.kind}\t{found.path}:{found.line}\t{found.function}\t{found.target}")


if __name__ == "__main__":
    main()
