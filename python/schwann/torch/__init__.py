"""Runs PyTorch modules on schwann.

>>> fast = schwann.torch.trace(module.eval(), example_inputs)
>>> fast = torch.compile(module, backend="schwann")
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("`schwann.torch` needs PyTorch; `pip install 'schwann[torch]'`", name="torch")

from schwann.torch._analysis import Analysis, Unsupported, analyze
from schwann.torch._parallel import DataParallel
from schwann.torch._partition import FallbackWarning
from schwann.torch._ranks import job
from schwann.torch._trace import Traced, trace
from schwann.torch._trainer import Trainer

__all__ = ["Analysis", "DataParallel", "FallbackWarning", "Traced", "Trainer", "Unsupported", "analyze", "job", "trace"]
