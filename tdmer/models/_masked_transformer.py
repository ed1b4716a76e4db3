"""MAE-CIL's network: DyTox's, with a detail branch and a decoder that restores masked patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tdmer.models._convit import GatedPositionalBlock, small_parameter
from tdmer.models._token_transformer import PatchEncoder, TokenTransformer

DETAIL_BLOCK = 1  # the second
DETAIL_SHARE = 5  # one in this many of that block's channels
LOW_FREQUENCIES = 8  # are those of up to one cycle in this many pixels


def high_pass(images: Tensor) -> Tensor:
    """The images' spectra, without the frequencies that are low in both directions."""
    rows, columns = (
        torch.fft.fftfreq(side, device=images.device).abs() > 1 / LOW_FREQUENCIES + 1e-6
        for side in images.shape[2:]
    )
    return torch.fft.fft2(images) * (rows[:, None] | columns)


class BilateralAutoencoder(nn.Module):
    """A patch encoder with a main and a detail sequence, and one decoder for both."""

    def __init__(self, encoder: PatchEncoder, shape: tuple[int, int, int], heads: int) -> None:
        super().__init__()
        width, self.side = encoder.positions.shape[1], encoder.embed.kernel_size[0]
        self.grid = (shape[1] // self.side, shape[2] // self.side)
        self.encoder = encoder
        self.detail = nn.Linear(max(1, width // DETAIL_SHARE), width)
        self.mask_token = small_parameter(width)
        self.decoder = nn.Sequential(
            GatedPositionalBlock(width, heads, 0.0, self.grid),
            nn.Linear(width, shape[0] * self.side**2),
        )

    def decoder_bytes(self) -> int:
        """Of the weights that only reconstruction uses."""
        return sum(x.nbytes for x in (self.mask_token, *self.decoder.parameters()))

    def sequences(self, images: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The main and detail tokens of all patches, or of the (N, k) patches that are `kept`."""
        encoder = self.encoder
        tokens = encoder.embed(images).flatten(2).mT + encoder.positions
        if kept is not None:
            tokens = tokens.take_along_dim(kept[..., None], 1)
        for number, block in enumerate(encoder.blocks):
            tokens = block(tokens, kept)
            if number <= DETAIL_BLOCK:
                early = tokens[..., : self.detail.in_features].detach()
        return tokens, self.detail(early)

    def decode(self, tokens: Tensor, kept: Tensor) -> Tensor:
        """Whole images from one sequence of the kept patches."""
        positions = self.encoder.positions.detach()  # or the detail loss would train the encoder
        blanks = (self.mask_token + positions).expand(len(tokens), -1, -1)
        filled = blanks.scatter(1, kept[..., None].expand_as(tokens), tokens.to(blanks.dtype))
        patches = self.decoder(filled).to(blanks.dtype)  # the FFT has no bfloat16
        return F.pixel_shuffle(patches.mT.unflatten(2, self.grid), self.side)

    def reconstruct(self, images: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result with the kept patches pasted back, the main image and the detail image."""
        main, detail = (self.decode(tokens, kept) for tokens in self.sequences(images, kept))
        restored = main + torch.fft.ifft2(high_pass(detail)).real
        is_kept = kept.new_zeros(len(kept), len(self.encoder.positions)).scatter(1, kept, 1) > 0
        cells = is_kept.unflatten(1, self.grid)[:, None].expand(-1, self.side**2, -1, -1)
        return images.where(F.pixel_shuffle(cells, self.side), restored), main, detail

    def forward(self, images: Tensor, known: Tensor) -> Tensor:
        """Restore images of which a quarter of the patches are `known`, by a mask of pixels."""
        is_unknown = ~known[:, 0, :: self.side, :: self.side].flatten(1)
        kept = is_unknown.byte().argsort(dim=1, stable=True)[:, : max(1, is_unknown.shape[1] // 4)]
        return self.reconstruct(images, kept)[0]


class MaskedTransformer(TokenTransformer):
    """Each task's token reads both sequences, and an MLP fuses the two embeddings."""

    def __init__(
        self, image_shape: tuple[int, int, int], patch_size: int, width: int, heads: int, depth: int
    ) -> None:
        super().__init__(image_shape, patch_size, width, heads, depth)
        self.encoder = BilateralAutoencoder(self.encoder, image_shape, heads)
        layers = [nn.Linear(inputs, width) for inputs in (2 * width, width, width)]
        self.fusion = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])

    @property
    def autoencoder(self) -> BilateralAutoencoder:
        """It takes the place of DyTox's encoder, and so is frozen whenever that would be."""
        return self.encoder

    def embeddings(self, images: Tensor) -> Tensor:
        tokens, sequences = torch.stack(list(self.tokens)), self.autoencoder.sequences(images)
        return self.fusion(torch.cat([self.task_block(tokens, x) for x in sequences], dim=2))
