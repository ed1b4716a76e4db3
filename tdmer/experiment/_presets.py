"""Named groups of settings."""

_PAPER_CIFAR100: dict[str, object] = {
    "dataset": "cifar100",
    "backbone": "resnet32",
    "memory": 2000,
    "codec": "cp",
    "rank": 12,
    "raw_fraction": 0.2,
    "max_error": 0.07,
}

PRESETS: dict[str, dict[str, object]] = {
    "cifar100-b0-inc10": _PAPER_CIFAR100 | {"base": 0, "increment": 10},
    "cifar100-b0-inc20": _PAPER_CIFAR100 | {"base": 0, "increment": 20},
    "cifar100-b50-inc10": _PAPER_CIFAR100 | {"base": 50, "increment": 10},
    "quick": {
        "dataset": "cifar100",
        "classes": 20,
        "base": 0,
        "increment": 5,
        "backbone": "resnet8",
        "memory": 400,
        "epoch_scale": 0.1,
    },
    "demo": {
        "dataset": "photos",
        "base": 4,
        "increment": 2,
        "backbone": "resnet8",
        "memory": 200,
        "max_error": 0.15,  # the night sky is so dark that few of its crops are within 0.07
        "batch_size": 32,
        "epoch_scale": 0.05,
        "equal_updates": True,
    },
}
