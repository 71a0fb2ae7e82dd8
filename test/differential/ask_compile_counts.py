"""How often ordinary programs compile, with one thread."""

from unittest import mock

import torch
from ask_checkpoints import digest
from blocks import Counting
from findings import outcome
from ordinary_programs import FAMILIES
from torch._dynamo.output_graph import OutputGraph

# Each config takes these names for its own.
_SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 32,
    "pad_token_id": 0,
}


def _observe(name, program, call):
    """A trace that is abandoned reaches no backend, so traces are counted too."""
    torch._dynamo.reset()
    backend = Counting()
    compiled = torch.compile(program, backend=backend)
    with mock.patch.object(
        OutputGraph, "__init__", autospec=True, side_effect=OutputGraph.__init__
    ) as traces:
        results = [outcome(lambda: digest(call(compiled))) for _ in range(4)]
    return {
        f"{name}, results": results,
        f"{name}, traces": traces.call_count,
        f"{name}, compiles": backend.compiles,
        f"{name}, runs of a graph": backend.runs,
    }


def of_family(family):
    x, found = torch.linspace(-1, 1, 8).view(2, 4), {}
    for name, make in FAMILIES[family].items():
        torch.manual_seed(0)
        found |= _observe(name, make(), lambda compiled: compiled(x))
    return found


def of_model(kind):
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **_SMALL))
    inputs = {"input_ids": torch.arange(1, 9).view(2, 4)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]

    def train(compiled):
        return compiled(**inputs).last_hidden_state

    @torch.no_grad()
    def infer(compiled):  # transformers collects the hidden states with hooks.
        return compiled(**inputs, output_hidden_states=True).last_hidden_state

    return {
        **_observe(f"{kind} in training", model.train(), train),
        **_observe(f"{kind} in inference", model.eval(), infer),
    }
