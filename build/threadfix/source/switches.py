"""Read PyTorch's build switches, such as USE_CUDNN=0, from the environment."""

import os


def is_off(name: str) -> bool:
    return os.environ.get(name, "").upper() in {"0", "OFF", "NO", "N", "FALSE"}


def user_switches() -> dict[str, str]:
    """Those that the user set, for the plan and the provenance. The build sees every variable."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("USE_")
        or name in {"BLAS", "CMAKE_BUILD_TYPE", "DEBUG", "REL_WITH_DEB_INFO"}
        # CI servers keep addresses and job names in variables with the same prefix.
        or (name.startswith("BUILD_") and (is_off(name) or value.upper() in {"1", "ON"}))
    }
