"""With one thread, ordinary programs compile exactly as often as on stock."""

import importlib.util

import pytest
from findings import differences
from sides import SLOW, ask_both

MODELS = ["gpt2", "llama", *(["bert", "t5", "bart", "mixtral"] if SLOW else [])]
QUESTIONS = {
    family: ("ask_compile_counts.of_family", family)
    for family in ("hooks", "containers", "configs", "parametrizations")
}
# Left out and not skipped, since `./setup.sh test` takes a skip here for a failure.
if importlib.util.find_spec("transformers"):
    QUESTIONS |= {kind: ("ask_compile_counts.of_model", kind) for kind in MODELS}


def of_aspect(aspect, found):
    return [seen for key, seen in found.items() if key.endswith(f", {aspect}")]


@pytest.mark.parametrize("family", QUESTIONS)
def test_compile_counts(sides, tier, fail_with, family):
    stock, patched = ask_both(sides, *QUESTIONS[family])
    # Two sides that fail alike, or compile nothing, would agree.
    for aspect, is_good in {
        "results": lambda results: "raised" not in str(results),
        "runs of a graph": bool,
    }.items():
        found = of_aspect(aspect, stock)
        assert sum(map(is_good, found)) > 0.9 * len(found), found
    fail_with(differences(tier, stock, patched))
