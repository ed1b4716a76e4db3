"""LUCIR and PODNet."""

import math
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import tensor

from tdmer.learners import LUCIR, PODNet, Setup, Task
from tdmer.learners._cosine import k_means, margin_ranking, proxy_nca
from tdmer.models import MapOutputs, StagedBackbone, find_backbone

SHAPE = (3, 8, 8)
TASKS = [Task(0, 0, (9,)), Task(1, 1, (9, 9, 9))]


def grown(kind, dataset="cifar100", **options):
    """A learner in its second task, whose two features are the means of its input's channels."""

    def make_backbone(**_):
        stage = torch.nn.Sequential(torch.nn.Identity())
        return StagedBackbone(torch.nn.Identity(), torch.nn.Sequential(stage, stage), 2)

    learner = kind(Setup(make_backbone, SHAPE, dataset), **options)
    for task in TASKS:
        learner.grow(task)
    return learner


def pixels(rows):
    return tensor(rows, dtype=torch.float32)[:, :, None, None]


@pytest.mark.parametrize(("dataset", "weight"), [("cifar100", 5), ("imagenet100-first", 10)])
def test_lucir_loss(dataset, weight):
    learner = grown(LUCIR, dataset)
    learner.model.head.old.data = tensor([[[3.0, 4.0]]])
    learner.model.head.new.data = tensor([[[0.0, 2.0]], [[-1.0, 0.0]], [[8.0, 6.0]]])
    learner.model.scale.data.fill_(2)
    outputs = learner.model(pixels([[7, 0], [7, 0]]))  # cosines 0.6, 0, −1 and 0.8
    batch = SimpleNamespace(images=pixels([[0, 1], [3, 4]]), labels=tensor([0, 3]))
    log_sum = math.log(math.exp(1.2) + 1 + math.exp(-2) + math.exp(1.6))
    weight *= math.sqrt(1 / 3)
    ranking = 2 * (0.7 + 0) / 2  # one of the two images is old; its rivals are 0.8 and 0
    assert learner.stages(TASKS[1])[0].loss(outputs, batch).tolist() == approx(
        [log_sum - 1.2 + weight + ranking, log_sum - 1.6 + 0.4 * weight]
    )


def test_ranking_with_one_new_class_or_no_old_image():
    cosines = tensor([[0.2, 0.1], [0.4, 0.3]])
    assert margin_ranking(cosines, tensor([0, 0]), 1).tolist() == approx([0.4, 0.4])
    assert margin_ranking(cosines, tensor([1, 1]), 1).tolist() == [0, 0]


def imprinted(kind):
    learner = grown(kind)
    learner.model.head.old.data[:] = tensor([3.0, 4.0])
    batches = [
        (pixels([[0, -3], [9, 0]]), tensor([2, 1])),
        (pixels([[0, 1], [-2, 0]]), tensor([1, 3])),
    ]
    learner.prepare(TASKS[1], lambda: batches)
    return learner.model.head.new.detach()


def test_lucir_starts_a_class_at_its_mean_direction_and_the_old_norm():
    expected = [5 / math.sqrt(2), 5 / math.sqrt(2), 0, -5, -5, 0]
    assert imprinted(LUCIR).flatten().tolist() == approx(expected)


def test_podnet_starts_proxies_at_cluster_centres_even_with_few_images():
    found = [set(map(tuple, proxies.tolist())) for proxies in imprinted(PODNet)]
    assert found == [{(5, 0), (0, 5)}, {(0, -5)}, {(-5, 0)}]


def test_k_means_finds_the_means_of_separate_clusters():
    torch.manual_seed(0)
    points = tensor([0.0, 2, 100, 101, 105, 300, 304])[:, None]
    assert sorted(k_means(points, 3).flatten().tolist()) == [1, 102, 302]


@pytest.mark.parametrize(("for_nme", "gap", "scale"), [(False, 0.8, 7), (True, 7.2, 1)])
def test_podnet_scores(for_nme, gap, scale):
    model = grown(PODNet, podnet_nme=for_nme).model
    model.head.old.data = tensor([[[2.0, 0.0]] * 4 + [[3.0, 4.0]] * 6])  # cosines 1 and 0.6
    if not for_nme:
        model.scale.data.fill_(scale)
    far = 6 * math.exp(-gap)
    assert model(pixels([[5, 0]])).logits[0, 0].item() == approx(
        -scale * gap * far / (4 + far), rel=1e-5
    )


def test_proxy_nca_counts_the_true_class_as_one():
    outputs = MapOutputs(None, tensor([[1.0, 2.0, 4.0]] * 2).log(), [])
    found = proxy_nca(outputs, SimpleNamespace(labels=tensor([2, 0])))
    assert found.tolist() == approx([math.log(1 + 1 / 4 + 1 / 2), math.log(4 * (1 + 1 / 2 + 1))])


@pytest.mark.parametrize(
    ("dataset", "for_nme", "flat", "spatial"),
    [("cifar100", False, 1, 3), ("cifar100", True, 1, 5), ("imagenet100", False, 10, 8)],
)
def test_podnet_loss(dataset, for_nme, flat, spatial):
    learner = grown(PODNet, dataset, podnet_nme=for_nme)
    images, changed = torch.zeros(2, 1, 2, 2, 2)
    images[0, 0, 0, 0] = 3  # the teacher's profile is 1, 0 by row and 1, 0 by column
    changed[0, 0, 0] = tensor([1.0, -2.0])  # and this one's 5, 0 and 1, 4
    distance = math.sqrt(2 - 2 * 6 / math.sqrt(2 * 42))
    outputs = MapOutputs(tensor([[3.0, 4.0]]), torch.zeros(1, 4), [changed, 2 * images])
    batch = SimpleNamespace(images=images, labels=tensor([1]))
    train, balance = learner.stages(TASKS[1])
    drift = math.sqrt(4 / 3) * (flat * 0.4 + spatial * distance / 2)
    assert train.loss(outputs, batch).item() == approx(math.log(4) + drift)
    assert (balance.pool, balance.loss(outputs, batch).item()) == ("memory", approx(math.log(4)))


@pytest.mark.parametrize(
    ("name", "widths"),
    [("resnet8", [16, 32, 64]), ("resnet32", [16, 32, 64, 64]), ("resnet18", [64, 128, 256, 512])],
)
def test_podnet_shows_the_maps_of_the_backbones_own_pass(name, widths):
    learner = PODNet(Setup(find_backbone(name, image_shape=SHAPE), SHAPE)).eval()
    learner.grow(TASKS[0])
    images = torch.randn(2, *SHAPE)
    outputs = learner.model(images)
    assert [maps.shape[1] for maps in outputs.maps] == widths
    assert torch.equal(outputs.features, learner.model.backbone(images))
    assert outputs.maps[-1].min() < 0


@pytest.mark.parametrize(("kind", "proxies"), [(LUCIR, 1), (PODNet, 10)])
def test_parameter_count(kind, proxies):
    learner = kind(Setup(find_backbone("resnet32", image_shape=SHAPE), SHAPE))
    for task in TASKS:
        learner.grow(task)
    assert learner.parameter_count() == 466_256 + 4 * proxies * 64 + 1


@pytest.mark.parametrize(
    ("kind", "dataset", "stage", "epochs", "rates"),
    [
        (LUCIR, "cifar100", 0, 160, {79: 0.1, 80: 0.01, 120: 0.001}),
        (LUCIR, "imagenet1k", 0, 90, {29: 0.1, 30: 0.01, 60: 0.001}),
        (PODNet, "cifar100", 0, 160, {0: 0.1, 80: 0.05}),
        (PODNet, "cifar100", 1, 20, {0: 0.05, 19: 0.05}),
        (PODNet, "imagenet100", 0, 90, {0: 0.05, 45: 0.025}),
        (PODNet, "imagenet100", 1, 20, {19: 0.01}),
    ],
)
def test_schedules(kind, dataset, stage, epochs, rates):
    schedule = grown(kind, dataset).stages(TASKS[1])[stage].schedule
    assert (schedule.epochs, schedule.scaled(0.1).epochs) == (epochs, epochs // 10)
    assert {epoch: schedule.learning_rate(epoch) for epoch in rates} == approx(rates)
