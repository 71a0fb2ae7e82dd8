# Owner(s): ["module: dynamo"]
"""
Accelerators for a machine that has too few: sim:0 to sim:7.

Each has a real autograd thread and a generator of its own. They compute on the CPU, and
have no Triton, concurrent streams or CUDA graphs. Importing this changes nothing.
register() cannot be undone and makes "sim" the process's torch.accelerator, so tests
use device_test_utils.needs_devices, which keeps it out of the test runner's process.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import types
from pathlib import Path

from filelock import FileLock

import torch

COUNT = 8


def devices(count):
    """That many GPUs if the machine has them, and otherwise simulated devices."""
    kind = "sim" if is_registered() or torch.cuda.device_count() < count else "cuda"
    if kind == "sim":
        register()
    return [torch.device(kind, index) for index in range(count)]


def is_registered():
    return hasattr(torch, "sim")


def register():
    """Call this before the first backward(), which is when autograd counts devices."""
    if is_registered():
        return
    library = ctypes.CDLL(str(build()))
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module(library.exchange_device))
    _register_with_dynamo()
    _allow_flex_attention()


def build():
    """Compile the backend, once for each build of torch, and return the library."""
    source, root = Path(__file__).with_name("backend.cpp"), Path(torch.__file__).parent
    options = [
        *("-std=c++20", "-shared", "-fPIC", "-w"),
        f"-DDEVICE_COUNT={COUNT}",
        f"-DTORCH_MINOR={torch.__version__.split('.')[1]}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    identity = source.read_text(), options, torch.__version__, torch.version.git_version
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    library = cache / "torch_simulated_devices" / f"{name}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            paths = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-o", partial]
            command = ["g++", *options, source, *paths, "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            partial.replace(library)
    return library


def _device_module(exchange_device):
    """torch.sim: the part of torch.cuda that PyTorch asks of any accelerator."""
    generators = tuple(torch.ops.sim.default_generator(i) for i in range(COUNT))

    def current_device():
        return exchange_device(-1)

    def index_of(device):
        if isinstance(device, (str, torch.device)):
            device = torch.device(device).index
        return current_device() if device is None or device < 0 else device

    def set_device(device):
        exchange_device(range(COUNT)[index_of(device)])

    @contextlib.contextmanager
    def device(device):
        previous = current_device()
        set_device(device)
        try:
            yield
        finally:
            set_device(previous)

    def current_stream(device=None):
        return torch.Stream(torch.device("sim", index_of(device)))

    def get_rng_state(device=None):
        return generators[index_of(device)].get_state()

    def set_rng_state(new_state, device=None):
        generators[index_of(device)].set_state(new_state)

    def manual_seed(seed):
        generators[current_device()].manual_seed(seed)

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        current_device=current_device,
        current_stream=current_stream,
        default_generators=generators,
        device=device,
        device_count=lambda: COUNT,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=get_rng_state,
        is_available=lambda: True,
        is_initialized=lambda: True,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed_all,
        set_device=set_device,
        set_rng_state=set_rng_state,
        synchronize=lambda device=None: None,
    )
    return module


def _register_with_dynamo():
    from torch._dynamo import device_interface

    class SimInterface(device_interface.CpuInterface):
        Event = torch.Event
        Stream = torch.Stream
        current_device = staticmethod(torch.sim.current_device)
        current_stream = staticmethod(torch.sim.current_stream)
        device_count = staticmethod(torch.sim.device_count)
        set_device = staticmethod(torch.sim.set_device)

    device_interface.register_interface_for_device("sim", SimInterface)
    for index in range(COUNT):
        device_interface.register_interface_for_device(f"sim:{index}", SimInterface)


def _allow_flex_attention():
    """Most releases have a fixed list of the devices that flex_attention accepts."""
    from torch.nn.attention import flex_attention

    validate = flex_attention._validate_device

    def validate_unless_simulated(query, key, value):
        if query.device.type != "sim":
            validate(query, key, value)

    flex_attention._validate_device = validate_unless_simulated
