"""What stock has, patched has: each name, with its type and its signature."""

import re

from sides import ask_both, fail_with, touched_modules

# The fork wraps methods in these when torch is imported.
WRAPPED = ["threading", "concurrent.futures.thread", "torch.nn.modules.module"]

# Differences that are meant, as {"module.name: aspect": why}. docs/limits.md has each.
INTENDED = dict.fromkeys(
    [
        f"torch._dynamo.mutation_guard._GenerationTracker{what}"
        for what in (": signature", ".__init__: signature", ".generation: type")
    ],
    "On 2.16, generation is a property, so that saved artifacts begin their own thread's.",
)


def assert_same(stock, patched):
    assert stock
    lines = {}
    for key, (exact, *_) in stock.items():
        if exact not in patched.get(key, ()) and key not in INTENDED:
            has = patched.get(key, ["absent"])[0]
            # One line for a name that is gone, and one for all entries of a config.
            name = re.sub(r"\[.*\]", "", key.partition(": ")[0])
            lines.setdefault(name, f"{key}: {exact} on stock, {has} on patched")
    fail_with(list(lines.values()))


def test_names_in_touched_modules(sides):
    modules = [*touched_modules(), *WRAPPED]
    assert_same(*ask_both(sides, "ask_names.of_modules", modules))


def test_config_entries(sides):
    assert_same(*ask_both(sides, "ask_names.of_config_entries"))
