"""The `schwann` command."""

import signal
import sys

from schwann import _native


def main() -> int:
    # Python's own handler would only take note of Ctrl-C until the command is done.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(["schwann", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
