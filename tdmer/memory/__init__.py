"""The replay memory: a byte budget, herded raw exemplars and coded ones."""

from tdmer.memory._load import load
from tdmer.memory._replay import ReplayMemory

__all__ = ["ReplayMemory", "load"]
