"""A data set that draws from a memory, in a module that a spawned worker can import."""

from torch.utils.data import Dataset

import tdmer


class Samples(Dataset):
    def __init__(self, memory):
        self.memory = memory

    def __len__(self):
        return 4

    def __getitem__(self, _):
        shifted, _, _ = self.memory.batch([0] * 32, augment=tdmer.Augment(pad=2))
        return self.memory.sample(16)[0], self.memory.sample_positions(16), shifted
