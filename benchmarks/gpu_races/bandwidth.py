"""The GPU's memory bandwidth, as a copy by PyTorch reaches it."""

from dataclasses import dataclass
from functools import partial

from gpu_races.case import EAGER, THEIRS, Setup, Way, Ways

# Enough to hide the launch and the wait.
COPIES = 10


@dataclass(frozen=True)
class Copy:
    sides = (THEIRS,)
    gigabytes = 3.0

    def size(self, setup: Setup) -> int:
        return 1 << (20 if setup.is_miniature else 30)

    def bytes_moved(self, setup: Setup) -> int:
        return 2 * self.size(setup)

    def ways(self, side: str, setup: Setup) -> Ways:
        return {EAGER: partial(self.way, setup)}

    def way(self, setup: Setup) -> Way:
        torch = setup.torch()
        source = torch.rand(self.size(setup) // 4, device=setup.torch_device)
        destination = torch.empty_like(source)

        def work() -> None:
            for _ in range(COPIES):
                destination.copy_(source)
            setup.synchronize()

        work()
        return Way(work, {}, steps=COPIES)
