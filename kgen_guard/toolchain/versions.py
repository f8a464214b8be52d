"""The versions of the libraries that a verdict depends on."""

import torch
import triton


def library_versions() -> dict[str, str]:
    """Ask the modules themselves, since nightly torch installs Triton under another distribution name."""
    return {"torch": str(torch.__version__), "triton": str(triton.__version__)}
