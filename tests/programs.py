"""What some tests need from outside: other programs, a GPU, and models from the hub.

Such a test is skipped when that is missing, with a reason that pytest prints. If `CI` is set, as `.ci/run` does, it
fails instead, so that a passing run has tested everything.
"""

import os
import shutil

import pytest

IN_CI = bool(os.environ.get("CI"))
# Parts of the errors for a model that cannot be downloaded.
NO_HUB = ["cannot reach", "HF_HUB_OFFLINE", "access was refused"]


def needs(*names):
    """Marks a test that runs these programs. `.ci/run` installs them."""
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing) and not IN_CI, reason=f"NOT TESTED: not installed: {', '.join(missing)}")


def not_tested(reason):
    """Ends the running test, because something that it needs is missing."""
    (pytest.fail if IN_CI else pytest.skip)(f"NOT TESTED: {reason}")


def check_download(error):
    """Ends the running test if the text `error` tells of a failed download."""
    if any(reason in error for reason in NO_HUB):
        not_tested(f"a real model could not be downloaded: {error.strip()}")
