"""The batch op's job."""

import torch

import tdmer

BATCH = 128


def coded_batches(images, codec, device):
    """A function that draws coded exemplars, cropped, flipped, brightened and normalised."""
    memory = tdmer.ReplayMemory(images.nbytes, codec, raw_fraction=0, max_error=None, device=device)
    memory.add(images, torch.arange(len(images)) % 10)
    augment = tdmer.Augment(pad=4, flip=True, brightness=63 / 255, mean=0.5, std=0.25)
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(len(memory), (BATCH,), generator=generator).to(device)
    draws = augment.draw(BATCH, images.shape[2:], generator).to(device)
    return lambda: memory.batch(index, augment=augment, draws=draws, validate=False)
