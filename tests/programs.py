"""Programs of others that some tests need. `.ci/run` installs them."""

import shutil

import pytest


def needs(*names):
    missing = [name for name in names if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")
