"""What a learner is told, and what it declares to the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.learners._schedule import Schedule, SteppedSGD
from tdmer.models import Classifier, Halves, Outputs
from tdmer.ops import Batch

# What the trainer lends to a hook that optimises something by itself.


class Sampler(Protocol):
    """Gives normalised batches. Its random choices follow from the run's seed and its place."""

    def pool(self, batch_size: int, count: int | None = None) -> Iterator[Batch]:
        """`count` augmented images of the training pool, or all of them, in random order."""

    def balanced(self, batch_size: int) -> Iterator[Batch]:
        """The exemplars, and as many images of each new class as an old class has, augmented.

        The new images have passed through the codec in the same proportion as the exemplars.
        While the memory is empty, this gives the whole pool.
        """

    def exemplars(self, batch_size: int) -> Iterator[Batch]:
        """Every exemplar in the memory, unaugmented."""


class EpochEnd(NamedTuple):
    """The argument of a stage's `after_epoch`.

    `epoch` has just ended, and counts from 0 among the stage's `epochs`. It began with the learning
    `rate`. The `sampler` gives batches.
    """

    epoch: int  # the one that has just ended, from 0
    epochs: int  # of the stage
    rate: float  # the learning rate with which the epoch began
    sampler: Sampler


class RawExemplars(NamedTuple):
    """The new classes' uncompressed exemplars. A network's input is `pixels * scale + bias`."""

    pixels: Tensor  # uint8 (N, C, H, W)
    labels: Tensor
    scale: Tensor  # (C, 1, 1)
    bias: Tensor  # (C, 1, 1)


FIRST_TASK_SCHEDULE = SteppedSGD(epochs=200, milestones=(60, 120, 170), weight_decay=5e-4)

TaskImages = Callable[[], Iterable[tuple[Tensor, Tensor]]]
"""Makes one pass over the task's training images, unaugmented and normalised, with their labels."""

POOLS = ("mixed", "held-out", "memory")  # in the order in which their stages run


@dataclass(frozen=True)
class Setup:
    """What a learner is built from.

    Attributes:
        make_backbone: Builds a new backbone of the run's kind.
        image_shape: (C, H, W).
        dataset: The data set's name.
        batch_size: The images in a step, over all processes.
        classes: The number of classes in all the run's tasks. With `--from` it keeps the first
            run's value, so a task's `seen_classes` can be larger.
        frozen: With `--freeze`, no stage changes a backbone from `make_backbone`.
    """

    make_backbone: Callable[..., nn.Module]
    image_shape: tuple[int, int, int]
    dataset: str = "cifar100"
    classes: int = 0
    frozen: bool = False
    batch_size: int | None = None


@dataclass(frozen=True)
class Task:
    """One step of the sequence. Labels count from 0 in the order in which classes arrive.

    Attributes:
        index: The task's number, from 0.
        old_classes: The number of classes in earlier tasks.
        class_sizes: The number of training images of each new class.
        exemplars: Each old label's numbers of exemplars, as (raw, coded).
        nominal_exemplars: The exemplars that each old class would have without compression.
        revisited: With `--from`, the number of new images of each old label.
        on_maps: Whether stages and hooks get feature maps instead of images.
    """

    index: int
    old_classes: int
    class_sizes: tuple[int, ...]
    exemplars: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    nominal_exemplars: int = 0
    revisited: Mapping[int, int] = field(default_factory=dict)
    on_maps: bool = False

    @property
    def images(self) -> int:
        """The training images that the task brings."""
        return sum(self.class_sizes) + sum(self.revisited.values())

    @property
    def new_classes(self) -> int:
        """The number of classes that the task adds."""

        return len(self.class_sizes)

    @property
    def seen_classes(self) -> int:
        """The number of old and new classes together."""

        return self.old_classes + self.new_classes

    @property
    def labels(self) -> range:
        """The labels of the new classes."""
        return range(self.old_classes, self.seen_classes)


@dataclass(frozen=True)
class Stage:
    """One spell of training with one optimiser.

    The loop calls `network` on a batch and gives the outputs to `loss`, which returns one value
    per image; the loop weights and averages them. `parameters` is called as the stage starts:
    only those get gradients, and each of them must get one in every step. The loop puts `network`
    in train mode and the rest of the learner in eval mode.

    The "mixed" pool is the task's images with the old classes' exemplars. If a stage sets
    `held_out`, that many images of each class are moved from it to the "held-out" pool, for all of
    the task's stages. The largest `held_out` among them applies, but at most half of a class is
    moved. The stages on that pool run next, and then `calibrate`. Both are skipped if no image is
    held out. The "memory" pool is the exemplars alone, the new classes' included, so its stages run
    last.

    With `paired`, a batch also has `decoded`: its new images, passed through the codec and
    augmented alike. `decoded_rows` has their rows in the batch. `after_epoch` runs like the
    learner's hooks, in eval mode and without gradients.

    Raw exemplars are held out before coded ones, and the held-out new images pass through the codec
    in the same proportion. Every held-out image has kind 0, and can still become an exemplar. It
    is held out for that task only, and `prepare` and `finish` still see all new images. A paired
    stage needs `--adaptive-share 0` and `--decoded-share 0`.

    Attributes:
        name: Distinct among the task's stages.
        mix: Returns the batch to train on instead, as for MixUp.
        repeats: How often each drawn image appears in a batch, each time with its own augmentation.
        rate_changes: How often the learning rate changes in an epoch. Above 1, the schedule is
            asked about fractions of an epoch.
    """

    name: str
    network: nn.Module
    parameters: Callable[[], Iterable[nn.Parameter]]
    loss: Callable[[Any, Any], Tensor]  # the outputs, and the batch or what `mix` made of it
    schedule: Schedule
    pool: Literal["mixed", "held-out", "memory"] = "mixed"
    mix: Callable[[Batch], Any] | None = None  # may draw from torch's global generators
    repeats: int = 1
    rate_changes: int = 1
    held_out: int = 0
    paired: bool = False
    after_epoch: Callable[[EpochEnd], None] | None = None

    def learning_rate(self, epoch: int, part: int) -> float:
        """The rate after `part` of the epoch's `rate_changes`."""
        place: Any = epoch + part / self.rate_changes if part else epoch
        return self.schedule.learning_rate(place)


def first_task_loss(outputs: Outputs, batch: Batch) -> Tensor:
    return F.cross_entropy(outputs.logits, batch.labels, reduction="none")


class Learner(nn.Module, ABC):
    """A model and the way it learns. By default each task is one stage over all parameters.

    A task goes through `grow`, `prepare`, the stages on the mixed and the held-out pool,
    `calibrate`, `compare`, `finish`, the choice of exemplars, `fit_to_extras`, and the stages on
    the memory pool. Images that only add to old classes pass through the last task's stages again,
    without `grow` and `prepare`.

    All state lives in the state dict, and only `grow` changes its shape. Calling `grow` for tasks 0
    to t on a fresh learner therefore gives one that can load any state dict of task t. A
    keyword-only argument of the constructor is an option, which `--option NAME=VALUE` sets. Its
    value must fit into JSON, and match a `bool`, `int`, `float` or `str` annotation.

    The default first task is 200 epochs of SGD on cross-entropy. Stages use SGD with momentum 0.9
    from a learning rate of 0.1, unless their schedule says otherwise. `after_epoch` and
    `revise_exemplars` run in one process, with seeded random numbers; use `torch.enable_grad()` for
    gradients there. A learner with `halves` can use neither of them, nor a paired stage.

    Attributes:
        model: The network that `build_model` returned.
        uses_memory: Whether the learner keeps exemplars. Every learner must set it.
        first_schedule: The first task's schedule.
        later_schedule: The schedule from the second task on. It is required unless `stages` is
            overridden.
        keeps_all_data: Whether the mixed pool has the training images of all classes so far.
        herds_exemplars: Whether exemplars are herded. Otherwise they are drawn at random.
        own_backbone: The name of a backbone that `build_model` builds itself. Runs then refuse
            other backbones and `--pretrained`.
        scales_outputs: Whether the logits must be calibrated to give probabilities.
        classifier: The classifier that predicts by default, if the run scored it.
        fixed_options: The options that `--from` may not change.
        default_batch_size: The batch size, unless the run sets one.
        default_augment: The augmentation policy, unless the run sets one.
    """

    uses_memory: ClassVar[bool]
    keeps_all_data: ClassVar[bool] = False
    herds_exemplars: ClassVar[bool] = True
    own_backbone: ClassVar[str | None] = None
    fewest_new_classes: ClassVar[int] = 0  # that a task needs in order to teach anything
    replays_maps: ClassVar[bool] = True  # if it has halves, `--codec auto` stores their maps
    scales_outputs: ClassVar[bool] = False
    classifier: ClassVar[str] = "ridge"
    usual_settings: ClassVar[tuple[tuple[str, object], ...]] = ()  # for those left open
    fixed_options: ClassVar[tuple[str, ...]] = ()
    default_batch_size: ClassVar[int] = 128
    default_augment: ClassVar[str] = "none"
    first_schedule: ClassVar[Schedule] = FIRST_TASK_SCHEDULE
    later_schedule: ClassVar[Schedule]

    def __init__(self, setup: Setup) -> None:
        """Raises ValueError for a backbone or an option that the learner cannot use."""
        super().__init__()
        self.model = self.build_model(setup)

    def build_model(self, setup: Setup) -> Any:
        """Make the network. By default it is a `Classifier` on the run's backbone."""

        return Classifier(setup.make_backbone())

    def forward(self, images: Tensor) -> Outputs:
        """The features and logits by which the learner is scored and exemplars are herded."""
        return self.model(images)

    def halves(self) -> Halves | None:
        """The network as a front that is frozen and a back that learns from the front's maps.

        Overriding this lets a run store maps as exemplars. The front is frozen from the start if
        it is pretrained, and otherwise after the first task. From then on `task.on_maps` is set:
        batches and hooks get its maps in place of images, and only the back may change.

        Build the halves here, from the model's layers: if they were stored, the state dict would
        hold those layers twice. Until `task.on_maps` is set, no stage can train on a memory of
        maps. Run in turn, the halves must give what `forward` gives.
        """
        return None

    def other_networks(self) -> dict[str, nn.Module]:
        """Networks that return `Outputs` and are scored too, under these names."""
        return {}

    def parameter_count(self) -> int:
        """Of the network that `forward` runs."""
        return sum(parameter.numel() for parameter in self.model.parameters())

    def statistics_bytes(self) -> int:
        """What the learner keeps about old data in place of exemplars."""
        return 0

    def grow(self, task: Task) -> None:
        """Make room for the task's classes."""
        self.model.head.grow(task.new_classes)

    def prepare(self, task: Task, images: TaskImages) -> None:
        """Called in eval mode, without gradients, before the first stage."""

    def stages(self, task: Task) -> list[Stage]:
        """The task's stages. Changes nothing: it is also called before `grow`, to plan the run."""
        schedule = self.later_schedule if task.index else self.first_schedule
        loss = partial(self.loss, task) if task.index else first_task_loss
        return [Stage("train", self.model, self.model.parameters, loss, schedule)]

    def online_stage(self, task: Task) -> Stage:
        """The one stage of an online run, which keeps its schedule's highest rate throughout.

        The learner has grown for all tasks, and `task` has all their classes as new ones. Of the
        other hooks, only `exemplar_extras` is called. A batch also has `class_shares`: the share of
        it that each class is expected to fill, which is 0 until the class's first image arrives.
        The shares are estimated from the memory's counts and the last 256 labels. Exemplars repeat
        in a batch only while the memory is too small to fill it. While it is empty, the new images
        repeat instead.

        A learner with hooks for the start or end of a task runs online only if it overrides this.
        """
        loss = partial(self.loss, task)
        return Stage("stream", self.model, self.model.parameters, loss, self.later_schedule)

    @abstractmethod
    def loss(self, task: Task, outputs: Any, batch: Batch) -> Tensor:
        """Each image's loss, from the second task on."""

    def calibrate(self, task: Task, images: TaskImages) -> None:
        """Called like `finish`, just before it, with the images that the stages held out."""

    def compare(self, task: Task, clean: Tensor, trained: Tensor) -> None:
        """Called like `finish`, just before it, if the task is on maps and the codec is lossy.

        It gets the maps of up to 128 new images twice: clean, as test images will give them,
        and passed through the codec in the same proportion as the images of the mixed pool.
        """

    def exemplar_extras(self, outputs: Outputs) -> dict[str, Tensor]:
        """Tensors to store with the images that gave `outputs`, with one row for each image.

        Their shapes and dtypes must be the same in every task, and their bytes count against the
        budget. Each comes back as a field of the batch, under its name, with zeros for the new
        images.

        It runs in eval mode after `finish`, on unaugmented images. Planning also calls it on blank
        images, to learn the shapes. To store logits, pad them to `setup.classes`. Extras are stored
        uncompressed and are not updated. Held-out images get zeros, even if they are exemplars.
        """
        return {}

    def finish(self, task: Task, images: TaskImages) -> None:
        """Called in eval mode, without gradients, before the exemplars are chosen."""

    def fit_to_extras(self, task: Task, extras: Mapping[str, Tensor], labels: Tensor) -> None:
        """Called like `finish`, once the exemplars are chosen, with all their extras and labels.

        A learner that overrides this is not scored by `nme` and `ridge`.
        """

    def forgone_share(self, task: Task) -> float:
        """The share of each new class's images to give up, from the second task on.

        The memory has their bytes while the task trains. Like `stages`, this changes nothing.
        """
        return 0.0

    def exemplar_shares(self, task: Task, images: TaskImages) -> Sequence[float]:
        """Each new class's lasting share of the memory's bytes. Called like `finish`, after it.

        The shares must be positive. A share of 2 gets twice the bytes of a share of 1.
        """
        return [1.0] * task.new_classes

    def revise_exemplars(self, task: Task, raw: RawExemplars, sampler: Sampler) -> Tensor:
        """The uint8 pixels to store for the new classes' raw exemplars, once they are chosen."""
        return raw.pixels

    def restore_exemplars(self, images: Tensor, known: Tensor) -> Tensor:
        """Complete normalised images, of which only the pixels of a (N, 1, H, W) mask are known.

        The codec `patches` needs this. It is called for each batch, so it must not use weights
        that the stage trains.
        """
        return images

    def box_network(self) -> nn.Module:
        """The network whose activation maps give the boxes of `cim-cam` and `cim-learnt`."""
        return self

    def task_measurements(self) -> dict[str, float]:
        """Numbers to record in results.json after each task. They must follow from the state."""
        return {}

    def objection(self, config: Mapping[str, Any]) -> str | None:
        """Why the method makes no sense with a run's final settings, if it does not."""
        return None


_BOUNDARY_HOOKS = (
    *("grow", "prepare", "stages", "calibrate", "compare", "finish", "fit_to_extras", "halves"),
    *("forgone_share", "exemplar_shares", "revise_exemplars", "keeps_all_data"),
)


def boundary_hook(learner: type[Learner]) -> str | None:
    """A hook that needs task boundaries, and that no `online_stage` was written to do without."""
    for owner in learner.__mro__:
        if "online_stage" in vars(owner):
            break
        if hooks := [name for name in _BOUNDARY_HOOKS if vars(owner).get(name)]:
            return f"{owner.__name__}.{hooks[0]}"
    return None


def overrides(learner: Learner, hook: Callable[..., object]) -> bool:
    """Whether the learner has its own version of this hook of `Learner`."""
    return getattr(type(learner), hook.__name__) is not hook


# A method that works on any learner is a class that is mixed into that learner's class.


@cache
def combined(*parts: type[Learner]) -> type[Learner]:
    """A subclass of all the parts, of which the last is the host. Each may call `super()`."""
    if len(parts) == 1:
        return parts[0]

    def reduce(learner: Learner, _protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find this class by its name, so it is told to make the class again."""
        return _blank, parts, learner.__getstate__()

    name = "".join(part.__name__ for part in parts)
    return type(name, parts, {"__reduce_ex__": reduce, "__module__": parts[-1].__module__})


def _blank(*parts: type[Learner]) -> Learner:
    return object.__new__(combined(*parts))


def check_option(name: str, value: float | None, lowest: float, highest: float) -> None:
    """Raise ValueError for a number outside these bounds."""
    if value is not None and not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {value}")
