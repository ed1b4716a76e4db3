"""Any model of the timm library as a backbone. timm is slow to import, so that waits for use."""

import difflib
import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

# Keeps padded average pools away from CUDA's channels-last kernel.
#
# In many releases of torch, that kernel's gradient is silently wrong (pytorch/pytorch#188344).


class ChannelsFirstPools(TorchFunctionMode):
    """Replaces the function, since some models call it without a module."""

    was_needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.avg_pool2d or not _is_padded(*args, **kwargs):
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.was_needed = True
        return _pool_channels_first(*args, **kwargs)


def _is_padded(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> bool:
    return input.dim() == 4 and any([padding] if isinstance(padding, int) else padding)


def _pool_channels_first(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # `contiguous` would leave the strides of 1×1 maps, by which torch chooses the kernel.
    pooled = F.avg_pool2d(input.clone(memory_format=torch.contiguous_format), *args, **kwargs)
    is_channels_last = input.is_contiguous(memory_format=torch.channels_last)
    return pooled.contiguous(memory_format=torch.channels_last) if is_channels_last else pooled


_HASH_LENGTH = 12


class TimmBackbone(nn.Module):
    """A timm model without its classifier. The ResNets' two options are accepted and ignored.

    With `input_size`, it first enlarges the images to that side, or takes their centre.
    """

    centre: Tensor | None  # marks the patches that `with_centre_patches` pools

    def __init__(
        self,
        name: str,
        image_shape: tuple[int, int, int],
        pretrained: bool,
        input_size: int | None = None,
        revision: str | None = None,
        *,
        projection_shortcuts: bool = False,
        last_relu: bool = True,
    ) -> None:
        import timm

        super().__init__()
        config = timm.get_pretrained_cfg(name)
        more: dict[str, Any] = {}
        if config and config.fixed_input_size:  # pretrained position embeddings are then resampled
            more["img_size"] = (input_size, input_size) if input_size else image_shape[1:]
        self._fixed_size = more.get("img_size")
        self.register_buffer("centre", None, persistent=False)
        if pretrained and revision and config and config.hf_hub_id:
            more["pretrained_cfg_overlay"] = {"hf_hub_id": f"{config.hf_hub_id}@{revision}"}
        self.to_size: nn.Module = nn.Identity()
        if input_size and input_size < min(image_shape[1:]):
            self.to_size = _Centre(input_size, image_shape)
        elif input_size:
            self.to_size = nn.Upsample(input_size, mode="bicubic")
        self.network = timm.create_model(
            name, pretrained=pretrained, num_classes=0, in_chans=image_shape[0], **more
        )
        # `num_features` is the wrong width for models with a layer after the pool.
        with torch.no_grad(), ChannelsFirstPools() as pools:
            blank = self.to_size(torch.zeros(1, *image_shape))
            self.feature_size = self.network.eval()(blank).shape[1]
        self.has_padded_pools = pools.was_needed
        self.has_batch_norm = any(isinstance(module, _BatchNorm) for module in self.modules())
        self.train()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (enlarge := self._modules.pop("enlarge", None)) is not None:  # an earlier release's
            self.to_size, self._fixed_size = enlarge, None
            self.register_buffer("centre", None, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = self.to_size(images)
        if self._fixed_size and images.shape[2:] != self._fixed_size:  # a learner has shrunk them
            images = F.interpolate(images, self._fixed_size, mode="bilinear")
        if images.shape[0] == 0 and not self.has_batch_norm:
            # Transformers cannot reshape an empty batch. A blank image is harmless in its place,
            # except to BatchNorm's statistics.
            return self._features(images.new_zeros(1, *images.shape[1:]))[:0]
        is_at_risk = self.has_padded_pools and not images.is_cpu and torch.is_grad_enabled()
        with ChannelsFirstPools() if is_at_risk else nullcontext():
            return self._features(images)

    def _features(self, images: Tensor) -> Tensor:
        network: Any = self.network
        if self.centre is None:
            return network(images)
        depths = [max(1, len(network.blocks) // 4) - 1, len(network.blocks) - 1]
        tokens, patches = network.forward_intermediates(images, depths, norm=True, output_fmt="NLC")
        parts = [(x * self.centre.flatten(0, 1)).sum(1) for x in patches]
        return torch.cat([F.normalize(x) for x in (network.forward_head(tokens), *parts)], 1)


def with_centre_patches(backbone: Any) -> nn.Module:
    """Append to a vision transformer's features what it sees in the image's central quarter.

    That is the mean patch token there: after a quarter of the blocks, where it tells colour and
    texture, and after the last. Each of the three parts has unit length.
    """
    from timm.models import VisionTransformer

    if not (isinstance(backbone, TimmBackbone) and type(backbone.network) is VisionTransformer):
        raise ValueError("centre_patches needs one of timm's plain vision transformers; drop it")
    rows, columns = backbone.network.patch_embed.grid_size
    backbone.centre = torch.zeros(rows, columns, 1)
    backbone.centre[rows // 4 : rows - rows // 4, columns // 4 : columns - columns // 4] = 1
    backbone.feature_size += 2 * backbone.network.embed_dim
    return backbone


class _Centre(nn.Module):
    def __init__(self, side: int, image_shape: tuple[int, int, int]) -> None:
        super().__init__()
        self._rows, self._columns = (
            slice((x - side) // 2, (x + side) // 2) for x in image_shape[1:]
        )

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, self._rows, self._columns]


def find_timm_model(
    name: str,
    image_shape: tuple[int, int, int],
    pretrained: bool,
    input_size: int | None,
    revision: str | None,
) -> Callable[..., TimmBackbone]:
    """A function that builds the model, or raises ValueError. A wrong name is refused at once."""
    _check_name(name, pretrained)

    def build(**variant: bool) -> TimmBackbone:
        nonlocal revision
        try:
            backbone = TimmBackbone(name, image_shape, pretrained, input_size, revision, **variant)
        except Exception as error:  # timm's models and the hub's client raise many types
            if not pretrained:
                raise ValueError(
                    f"timm/{name} cannot take images of {'×'.join(map(str, image_shape))} "
                    f"({error}); use another image size or backbone"
                ) from error
            find_timm_model(name, image_shape, False, input_size, None)()  # is the size at fault?
            weights = f"timm/{name} at {revision}" if revision else f"timm/{name}"
            raise ValueError(
                f"cannot load the weights of {weights} ({error}); check the connection to "
                "the Hugging Face hub, or set HF_HOME to a cache that holds them"
            ) from error
        if pretrained:  # later backbones get the same weights, even if the hub has newer ones
            revision = _cached_weights(name, revision)[0] or revision
        return backbone

    return build


def timm_weights(name: str, revision: str | None) -> tuple[str | None, str | None]:
    """The hub's commit, and a hash of the file, of the weights that were last loaded.

    Both are None for weights that do not come from the hub.
    """
    commit, path = _cached_weights(name, revision)
    if path is None:
        return None, None
    with path.open("rb") as content:
        return commit, hashlib.file_digest(content, "sha256").hexdigest()[:_HASH_LENGTH]


def _cached_weights(name: str, revision: str | None) -> tuple[str | None, Path | None]:
    import timm
    from huggingface_hub import try_to_load_from_cache

    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        return None, None
    own = Path(config.hf_hub_filename or "pytorch_model.bin")
    safe = own.with_name(own.name.replace("pytorch_", "")).with_suffix(".safetensors")
    for file in (safe, own.with_suffix(".safetensors"), own):  # in the order in which timm tries
        path = try_to_load_from_cache(config.hf_hub_id, file.as_posix(), revision=revision)
        if isinstance(path, str):
            return Path(path).parents[len(file.parts) - 1].name, Path(path)
    return None, None


def timm_normalisation(name: str, channels: int) -> dict[str, Any]:
    """The `mean` and `std` of the images on which a model was pretrained."""
    import timm

    _check_name(name, pretrained=True)
    config = timm.get_pretrained_cfg(name)
    found = {"mean": config.mean, "std": config.std} if config else {}
    return {key: x if len(x) == channels else fmean(x) for key, x in found.items()}


def timm_input_size(name: str) -> int | None:
    """The side of the images on which a model was pretrained."""
    import timm

    _check_name(name, pretrained=True)
    if "dinov2" in name:  # timm gives 518, which was only a short last phase of its training
        return 224
    config = timm.get_pretrained_cfg(name)
    return min(config.input_size[1:]) if config else None


def _check_name(name: str, pretrained: bool) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models())
        remedy = f"try {', '.join(close)}" if close else "timm.list_models() gives the names"
        raise ValueError(f"timm has no model {architecture!r}; {remedy}")
    with_weights = timm.list_models(f"{architecture}.*", pretrained=True)
    if pretrained and not with_weights:
        raise ValueError(
            f"timm has no pretrained weights for {architecture}; train it from scratch"
        )
    if name != architecture and name not in with_weights:
        choices = ", ".join(with_weights or [architecture])
        raise ValueError(f"timm has no weights {tag!r} for {architecture}; use one of {choices}")
