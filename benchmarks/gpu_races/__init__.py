"""The cases that gpu.py races, and the processes that run them.

PyTorch and schwann are imported only where they are used, so that a process holds no engine that it does not need.
"""
