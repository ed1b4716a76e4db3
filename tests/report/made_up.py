"""Results with chosen settings and accuracies, as a run would write them."""

import json

import numpy as np

from tdmer.experiment import Settings, fill_codec_defaults
from tdmer.learners import LEARNERS

DEFAULTS = {
    "data": "/no/such/data",
    "learner": "icarl",
    "classes": 4,
    "increment": 2,
    "image_size": 32,
    "memory": 400,
    "codec": "raw",
    "backbone": "resnet8",
    "batch_size": 128,
    "augment": "none",
    "device": "cpu",
    "precision": "fp32",
}
AUTO = {"codec": "sparse-tucker", "quality": 25, "left_to_auto": ["codec", "quality"]}


def write_run(folder, avg=50.0, edit=None, **changes):
    """Last is 10 below `avg`, and nme 1 above softmax. `edit` may change the results."""
    settings = fill_codec_defaults(Settings(**DEFAULTS | changes))
    classes = list(range(settings.increment, settings.classes + 1, settings.increment))
    order = settings.class_order
    if isinstance(order, int):  # the usual seed leaves the classes in place, and others turn them
        order = np.roll(range(settings.classes), order - Settings.class_order).tolist()
    budget = 3072 * 400 * LEARNERS[settings.learner].uses_memory

    def metrics(avg):
        curve = np.linspace(avg + 10, avg - 10, len(classes)).tolist()
        return {
            "avg": avg,
            "last": curve[-1],
            "curve": curve,
            "forgetting": 5.0,
            **dict.fromkeys(("top5", "old", "new"), curve),
            "matrix": [curve[: task + 1] for task in range(len(classes))],
            "confusion": (1 + 5 * np.eye(settings.classes, dtype=int)).tolist(),
        }

    counts = {"raw": budget // 3072, "coded": 0, "bytes": budget, "budget_bytes": budget}
    results = {
        "format": 1,
        "config": settings.config(),
        "codec": {"name": settings.codec},
        "backend": "avx2",
        "processes": 1,
        "scored_on": "validation" if settings.validation else "test",
        "class_order": order,
        "class_names": [f"class {number}" for number in order],
        "skipped_images": 0,
        "softmax": metrics(avg),
        "nme": metrics(avg + 1) if budget else None,
        "ridge": None,
        "tasks": [{"classes": x, **counts, "updates": 10, "seconds": 1.0} for x in classes],
    }
    if edit:
        edit(results)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results))
    return folder
