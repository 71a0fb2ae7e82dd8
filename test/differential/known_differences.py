"""
Every way in which a tier is allowed to differ from stock. docs/limits.md has each.

A key is a regular expression for the start of a line that a test would fail with.
"""

import re

KNOWN = {
    "minimal": {
        r"the flag of \w+, in a pool that it starts: ": (
            "The tracing and exporting flags belong to one thread."
        ),
    },
    "full": {
        r"torch\._export\.serde\.serialize\._CURRENT_DESERIALIZER: .* absent on patched": (
            "Each thread has its own, and it is None outside of torch.export.load."
        ),
        r"torch\.fx\.node\.Node\._repr_fn: type: .* builtins\.property on patched": (
            "Each thread has its own."
        ),
        r"torch\._inductor\.triton_bundler\.copy: .* absent on patched": (
            "That module no longer needs the import."
        ),
        r"torch\.cuda\.graphs\.CUDAGraph\.register_generator_state: ": (
            "It is a Python method, in place of a native one."
        ),
        r"torch\._dynamo\.mutation_guard\._GenerationTracker(\.__init__|\.generation)?: ": (
            "On 2.16, generation is a property, so that saved artifacts begin their "
            "own thread's."
        ),
        r"[^:]*refine_names.*: .* on stock, .*Named tensors are currently unsupported": (
            "After the first fork, random operators pass through Python, which refuses names."
        ),
        r"x\.refine_names[^:]*, generator: ": "The draw that was refused used no numbers.",
        r"aot_compile of reads_config, saved on full and loaded on stock: ": (
            "On 2.16, its guards on globals name an attribute that stock lacks."
        ),
        r"standard library, after a block: (threading|concurrent\.futures)\.": (
            "Wrappers carry a block to the threads and pools that are used inside it."
        ),
        r"(gevent|eventlet) before torch: \w+ block, spawned greenlet: ": (
            "Every greenlet then counts as a thread, and nothing sees it start."
        ),
        r"(other_set_member|value_of_same_type) compiles 1 more ": (
            "A guard sees the change, and nothing says that the graph does not depend on it."
        ),
        r"own write by the backend, .*'1 compiles', '3 runs'\] on stock, "
        r".*'2 compiles', '3 runs'\] on full": (
            "A backend's change to what its frame has read looks like another thread's."
        ),
        r"(int|global|class_attribute|list_grows|dict_grows|function_replaced) "
        r"keeps its second graph as stock does in every ": (
            "What changes during two compiles in a row is guarded as on stock the second "
            "time, unless it is back at the constant that the first graph was for."
        ),
    },
}


def is_known(tier, line):
    return any(re.match(pattern, line) for pattern in KNOWN[tier])
