"""The plan of a run that has no data set, and learns all its classes from a memory in one task."""

from dataclasses import replace

import torch

from tdmer.data import Dataset, Found, TensorSplit
from tdmer.experiment._planning._compression import Compression
from tdmer.experiment._planning._machine import best_precision, find_device
from tdmer.experiment._planning._network import Network, blank_extras, map_shape_of
from tdmer.experiment._planning._plan import Plan, Training
from tdmer.experiment._planning._pretrained import input_size_for, with_own_normalisation
from tdmer.experiment._planning._recipe import Recipe
from tdmer.experiment._planning._tasks import make_tasks
from tdmer.experiment._settings import AUTO, Budget, Settings
from tdmer.experiment._store import Inventory, Lineage
from tdmer.learners import LEARNERS
from tdmer.memory import ReplayMemory


def plan_on_memory(
    request: Settings, lineage: Lineage, memory: ReplayMemory, keeps_weights: bool
) -> Plan:
    """Unless it `keeps_weights` of an earlier run, the backbone loads its published ones."""
    device, shape, names = find_device(request.device), lineage.image_shape, lineage.class_names
    settings = replace(request, pretrained=True, increment=len(names), device=device.type)
    if settings.precision == AUTO:
        precision = best_precision(device, settings.backbone or "", shape[-1])
        settings = replace(settings, precision=precision)
    if not keeps_weights:
        unsized = replace(settings, image_size=None, input_size=None)
        settings = replace(
            settings,
            input_size=input_size_for(unsized, shape[-1]),
            batch_size=LEARNERS[settings.learner].default_batch_size,
        )
        lineage = replace(
            lineage, augment=with_own_normalisation(lineage.augment, settings, shape[0])
        )
    network = replace(Network.of(settings), pretrained=not keeps_weights)
    learner = network.build(lineage, device)
    sizes = [sum(memory.counts()[label]) for label in range(len(names))]
    tasks, map_shape = make_tasks([range(len(names))], sizes), map_shape_of(learner, shape)
    extras = blank_extras(learner, tasks, shape, device)

    if memory.bytes_per_class is not None:  # with room for the extras of another network
        room = max(sizes) * sum(row.nbytes for row in extras.values()) * (not keeps_weights)
        settings = replace(settings, memory_per_class=f"{memory.bytes_per_class + room}B")
    nothing = TensorSplit(torch.empty(0, *shape, dtype=torch.uint8), torch.empty(0).long())
    found = Found(f"the memory of {request.from_run}")
    return Plan(
        request=settings,
        config=settings.config(),
        dataset=Dataset(names, shape, lineage.augment, nothing, nothing, found),
        class_order=list(range(len(names))),
        inventory=Inventory(list(names), sizes, []),
        lineage=lineage,
        tasks=tasks,
        class_sizes=sizes,
        network=network,
        recipe=settings.part(Recipe),
        training=settings.part(Training),
        compression=replace(
            Compression.of(settings, shape, None), code_bytes=memory.nbytes / len(memory)
        ),
        budget=Budget.of(settings, memory.codec._raw_bytes(shape)),
        extras=extras,
        map_shape=map_shape,
        device=device,
        workers=0,
        warnings=(),
    )
