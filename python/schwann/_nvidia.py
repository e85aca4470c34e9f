"""Finds the libraries that NVIDIA's wheels have installed, which the system's loader does not know of."""

import os
import sys

from schwann._native import add_library_folder

FOLDERS = ["cu13/bin/x86_64", "cudnn/bin"] if sys.platform == "win32" else ["cu13/lib", "cudnn/lib"]


def register_libraries() -> None:
    """Tells the CUDA back end where to look once it is used. Nothing is loaded."""
    for entry in sys.path:
        # A relative entry stands for the working directory, which is no place to load libraries from.
        if os.path.isabs(entry) and os.path.isdir(package := os.path.join(entry, "nvidia")):
            for folder in FOLDERS:
                add_library_folder(os.path.join(package, folder))
