"""Fits SparseTucker's model: python scripts/fit_sparse_tucker.py CIFAR_100_FOLDER OUT.json

It learns from CIFAR-100 training images and from scikit-image's photos. Each round codes them
under the last round's tables and fits new ones to the result. Stored streams depend on the model,
so a new one needs a new table version beside the old one.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import skimage.data
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as V
from torch import Tensor

from tdmer.data._benchmarks import open_cifar100
from tdmer.data._dataset import DataOptions
from tdmer.ops import _sparse_format as f
from tdmer.ops._twin_sparse import choose_levels, transform

Model = dict[str, Any]

ROUNDS, STEPS_A_ROUND, BATCH = 3, 500, 16_000
CIFAR_STEPS, CIFAR_IMAGES = (7, 12, 20, 26, 40, 64), 400  # images at each step
PHOTO_STEPS, PHOTO_SIDES = (7, 12, 18, 28, 48), (224, 320, 192, 288, 256)
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")
# Diagonals share weights in these groups.
GROUPS = torch.tensor([0, 1, 2, 3, 4, 4, 5, 5, 5] + [6] * 4 + [7] * 5 + [8] * 13)
UNIT = 256  # a score of one token
KNOTS, LOWEST, HIGHEST = 24, 0.02, 14.0  # of the smooth family of distributions


class Samples(NamedTuple):
    """One row for each coded entry."""

    sums: Tensor  # the four neighbourhoods, and 1
    weight_row: Tensor
    prior_place: Tensor
    tokens: Tensor


def training_cores(folder: Path, tables: f.Tables) -> list[Tensor]:
    split = open_cifar100(DataOptions(folder)).train
    rows = torch.arange(len(CIFAR_STEPS) * CIFAR_IMAGES) * 20
    cifar = split.read(rows).unflatten(0, (CIFAR_IMAGES, -1)).unbind(1)
    batches = list(zip(cifar, CIFAR_STEPS, strict=True))
    photos = [torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) for name in PHOTOS]
    for step, side in zip(PHOTO_STEPS, PHOTO_SIDES, strict=True):
        crops = torch.stack([V.center_crop(V.resize(photo, side), side) for photo in photos])
        batches.append((torch.cat(crops.split(f.STRIP_HEIGHT, dim=2)), step))
    return [transform(f.to_tiles(x), tables, round(f.STEP_SCALE / step)) for x, step in batches]


def collect(core: Tensor, tables: f.Tables) -> tuple[Samples, Tensor]:
    """The coded entries, and rows of (class, previous tile's, previous channel's, extent)."""
    values, _, extents, _ = choose_levels(core, tables)
    tokens = f.token_of(values.abs())
    earlier = [F.pad(tokens, (0, 0, gap, -gap)) for gap in (1, 2)]
    sums = f.neighbourhoods(earlier[0], earlier[1], F.pad(tokens, (0, 0, 0, 0, 1, -1)))
    kind, diagonal = torch.arange(3)[:, None, None], torch.arange(f.DIAGONALS)[:, None]
    row, tile = torch.arange(f.TILE), torch.arange(core.shape[1])[:, None, None, None]
    extent = extents[..., None, None]
    is_coded = (diagonal < torch.tensor(f.EXTENTS)[extent]) & (row <= diagonal)
    is_coded &= diagonal - row < f.TILE

    on_edge = (row == 0) | (row == diagonal)
    prior = torch.where((tile == 0) & (diagonal == 0), f.FIRST_MEAN, diagonal)
    columns = (
        (kind * len(GROUPS) + GROUPS[diagonal]) * 2 + on_edge,
        (kind * len(f.EXTENTS) + extent) * 32 + prior,
        tokens.long(),
    )
    inputs = torch.stack([x[is_coded].float() for x in (*sums, torch.ones_like(tokens))], dim=1)
    neighbours = (F.pad(extents, gaps, value=f.NO_EXTENT) for gaps in ((0, 0, 1, -1), (1, -1)))
    contexts = torch.stack([torch.arange(3).expand_as(extents), *neighbours, extents], dim=3)
    samples = Samples(inputs, *(x.expand_as(tokens)[is_coded] for x in columns))
    return samples, contexts.flatten(0, 2)


class Scorer(torch.nn.Module):
    """A linear score, and a distribution of tokens that varies smoothly with it."""

    def __init__(self) -> None:
        super().__init__()
        scales = torch.logspace(math.log10(LOWEST), math.log10(HIGHEST), KNOTS)[:, None]
        shapes = -(torch.arange(16) - 0.7 * scales).abs() / (0.2 + 0.8 * scales.sqrt())
        self.weights = torch.nn.Parameter(torch.full((3 * len(GROUPS) * 2, 5), 0.07))
        self.log_priors = torch.nn.Parameter(torch.full((3 * len(f.EXTENTS) * 32,), -2.0))
        self.logits = torch.nn.Parameter(shapes)

    def fit(self, samples: Samples) -> None:
        rates = ((self.weights, 0.01), (self.log_priors, 0.1), (self.logits, 0.08))
        optimizer = torch.optim.Adam([{"params": [x], "lr": rate} for x, rate in rates])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS_A_ROUND)
        for _ in range(STEPS_A_ROUND):
            rows = torch.randint(len(samples.tokens), (BATCH,))
            optimizer.zero_grad()
            self.bits(Samples(*(column[rows] for column in samples))).mean().backward()
            optimizer.step()
            schedule.step()
            self.weights.data.clamp_(0, 255 / UNIT)  # keeps a score within int16
            self.log_priors.data.clamp_(-6, math.log(HIGHEST))

    def bits(self, samples: Samples) -> Tensor:
        score = (samples.sums * self.weights.index_select(0, samples.weight_row)).sum(1)
        score = score + self.log_priors.index_select(0, samples.prior_place).exp()
        place = (score.clamp(LOWEST, HIGHEST) / LOWEST).log() / math.log(HIGHEST / LOWEST)
        knot = (place.detach() * (KNOTS - 1)).long().clamp(0, KNOTS - 2)
        chances = self.logits.softmax(1).flatten()
        lower, upper = (chances.index_select(0, (knot + i) * 16 + samples.tokens) for i in (0, 1))
        return -torch.lerp(lower, upper, place * (KNOTS - 1) - knot).log2()

    def integers(self) -> tuple[Tensor, Tensor]:
        weights, priors = self.weights.detach(), self.log_priors.detach().exp()
        return (weights * UNIT).round().long(), (priors * UNIT).round().long()


def code_bits(counts: Tensor) -> Tensor:
    """What each row of counts costs under its own distribution."""
    return -torch.xlogy(counts, counts / counts.sum(-1, keepdim=True).clamp_min(1)).sum(-1)


def cut_scores(counts: Tensor) -> list[int]:
    """The thresholds between the distributions that lose the fewest bits."""
    totals = F.pad(counts.double().cumsum(0), (0, 0, 1, 0))
    spans = torch.stack([code_bits((totals - start).clamp_min(0)) for start in totals])
    spans[torch.ones_like(spans).tril() > 0] = math.inf
    best, choices = spans[0], []
    for _ in range(f.TOKEN_DISTRIBUTIONS - 1):
        best, starts = (best[:, None] + spans).min(0)
        choices.append(starts)
    thresholds = [f.SCORES]
    for starts in reversed(choices):
        thresholds.insert(0, int(starts[thresholds[0]]))
    return thresholds[:-1]


def to_frequencies(counts: Tensor) -> list[int]:
    """Shares of the states. Tokens that would not pay for one go through the escape."""
    chances = counts.double() / counts.sum().clamp_min(1)
    is_rare = (chances < 0.1 / f.STATES) | (torch.arange(16) == f.ESCAPE)
    rare, chances = chances[is_rare].sum(), chances * ~is_rare
    chances[f.ESCAPE] = rare + 1e-9
    frequencies = (chances > 0).double()
    while frequencies.sum() < f.STATES:
        frequencies[(chances * torch.log1p(1 / frequencies.clamp_min(1))).argmax()] += 1
    return [int(frequency) for frequency in frequencies]


def cluster_extents(contexts: Tensor) -> tuple[Tensor, Tensor]:
    """A distribution for each context, by Lloyd's algorithm, and each distribution's counts."""
    counts = torch.zeros(3, 16, 16, 16).index_put_(tuple(contexts.T), torch.ones(()), True)
    nearby = F.avg_pool2d(counts.movedim(3, 1), 3, 1, 1).movedim(1, 3)
    smoothed = (counts + 0.5 * nearby + counts.mean((1, 2), keepdim=True) * 0.01).flatten(0, 2)
    means = smoothed @ torch.arange(16.0) / smoothed.sum(1)
    groups = (means.argsort().argsort() * f.EXTENT_DISTRIBUTIONS) // len(means)
    for _ in range(30):
        totals = torch.zeros(f.EXTENT_DISTRIBUTIONS, 16).index_add_(0, groups, smoothed) + 0.01
        groups = (smoothed @ (totals / totals.sum(1, keepdim=True)).log().T).argmax(1)
    return groups.view(3, 16, 16), totals


def build_model(scorer: Scorer, samples: Samples, contexts: Tensor) -> Model:
    weights, priors = scorer.integers()
    scores = (samples.sums.long() * weights[samples.weight_row]).sum(1)
    scores = ((scores + priors[samples.prior_place]) >> f.SCORE_SHIFT).clamp_max(f.SCORES - 1)
    counts = torch.bincount(scores * 16 + samples.tokens, minlength=f.SCORES * 16).view(-1, 16)
    thresholds = cut_scores(counts)
    groups, extent_counts = cluster_extents(contexts)
    totals = [*(part.sum(0) for part in counts.tensor_split(thresholds)), *extent_counts]
    is_used = torch.arange(32) < torch.tensor(f.EXTENTS)[:, None]
    is_used[:, f.FIRST_MEAN] = True
    return {
        "weights": weights.view(3, -1, 2, 5)[:, GROUPS].tolist(),
        "priors": (priors.view(3, -1, 32) * is_used).tolist(),
        "thresholds": thresholds,
        "extents": groups.tolist(),
        "frequencies": [to_frequencies(row) for row in totals],
    }


def neutral_model() -> Model:
    """One rough distribution for everything, to code the first round with."""
    return {
        "weights": torch.zeros(3, f.DIAGONALS, 2, 5).long().tolist(),
        "priors": torch.zeros(3, len(f.EXTENTS), 32).long().tolist(),
        "thresholds": list(range(1, f.TOKEN_DISTRIBUTIONS)),
        "extents": torch.zeros(3, 16, 16).long().tolist(),
        "frequencies": [[200, 24, *[4] * 6, *[1] * 8]]
        * (f.TOKEN_DISTRIBUTIONS + f.EXTENT_DISTRIBUTIONS),
    }


def as_text(value: Any) -> str:
    """JSON with a table's rows on lines of their own."""
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f'"{key}": {as_text(x)}' for key, x in value.items()) + "\n}\n"
    if torch.tensor(value).numel() > 32:
        return "[\n" + ",\n".join(map(as_text, value)) + "]"
    return json.dumps(value, separators=(",", ":"))


def main(folder: str, out: str) -> None:
    torch.manual_seed(0)
    scorer, tables = Scorer(), f.expand(neutral_model())
    cores = training_cores(Path(folder), tables)
    for number in range(ROUNDS):
        parts, contexts = zip(*(collect(core, tables) for core in cores), strict=True)
        samples = Samples(*map(torch.cat, zip(*parts, strict=True)))
        scorer.fit(samples)
        model = build_model(scorer, samples, torch.cat(contexts))
        tables = f.expand(model)
        Path(out).write_text(as_text(model))
        print(f"round {number + 1}: {len(samples.tokens):,} entries", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
