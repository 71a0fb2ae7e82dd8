import types

state = types.SimpleNamespace()


def symbolic_trace(function):
    state.tracing = True
    try:
        return function(None)
    finally:
        state.tracing = False
