from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slidesurv import InputError
from slidesurv.encoders import splitting
from slidesurv.encoders.presets import EncoderSpec, Preset
from slidesurv.encoders.splitting import split_encoder
from slidesurv.features.choice import choose_features
from slidesurv.settings import Settings
from tests.encoders.tiny_encoders import normalised, tiny_encoder
from tests.encoders.weight_files import random_network

PIXELS = torch.randint(256, (5, 64, 64, 3), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        ("resnet", ("layer4.1.",)),
        ("resnet", ("layer3.1.", "layer4.0.", "layer4.1.")),
        ("vit", ("blocks.2.",)),
        ("vit", ("blocks.0.", "blocks.1.", "blocks.2.")),
    ],
)
def test_gradients_reach_just_the_last_blocks_and_equal_timms(tmp_path, kind, blocks):
    spec, plain = tiny_encoder(tmp_path, kind)
    trunk, tail = split_encoder(spec, len(blocks))
    direction = torch.randn(5, 32)
    features, expected = tail(trunk(PIXELS)), plain.requires_grad_()(normalised(PIXELS))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    for each in (features, expected):
        (each * direction).sum().backward()

    wanted = {name: p.grad for name, p in plain.named_parameters() if name.startswith(blocks)}
    found = {name: parameter.grad for name, parameter in tail.tuned().items()}
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    reached = [p for half in (trunk, tail) for p in half.parameters() if p.grad is not None]
    assert len(reached) == len(wanted)


def test_batchnorm_keeps_its_statistics_and_a_copy_has_blocks_of_its_own(tmp_path):
    trunk, tail = split_encoder(tiny_encoder(tmp_path, "resnet")[0], 2)
    activations = trunk(PIXELS)
    before, other = tail(activations), tail.copy().train()
    other(activations).sum().backward()
    torch.optim.SGD(other.tuned().values(), 0.01).step()
    torch.testing.assert_close(dict(other.named_buffers()), dict(tail.named_buffers()))
    assert torch.equal(tail(activations), before)
    assert not torch.allclose(other(activations), before)
    assert torch.equal(tail.copy(other.tuned())(activations), other(activations))


def test_threads_that_share_a_tail_get_their_own_features(tmp_path):
    trunk, tail = split_encoder(tiny_encoder(tmp_path, "vit")[0], 1)
    inputs = list(trunk(PIXELS).split(1)) * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(tail, inputs))
    torch.testing.assert_close(found, list(map(tail, inputs)))


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1), "num_heads": (1, 2), "embed_dim": 8}),
        ("eva02_tiny_patch14_224", {"depth": 3, "embed_dim": 24}),
    ],
)
def test_what_lies_between_the_blocks_of_other_networks_is_kept(tmp_path, architecture, arguments):
    plain = random_network(tmp_path / "w", architecture, num_classes=0, **arguments)
    preset = Preset("other", "none/other", architecture, plain.num_features, 1, "own", arguments)
    trunk, tail = split_encoder(EncoderSpec(preset, tmp_path / "w", "imagenet"), 2)
    pixels = 255 * torch.rand(3, 224, 224, 3)
    torch.testing.assert_close(
        tail.copy()(trunk(pixels)), plain(normalised(pixels)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Dinov2", "ViT"])
def test_a_transformers_network_is_split_too(tmp_path, family):
    import transformers

    size = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64}
    config = getattr(transformers, f"{family}Config")(**size, patch_size=16, intermediate_size=32)
    plain = getattr(transformers, f"{family}Model")(config).eval()
    plain.save_pretrained(tmp_path)
    spec, _ = choose_features(Settings(encoder=str(tmp_path), normalisation="imagenet"))
    trunk, untuned = split_encoder(spec, 1)
    tail = untuned.copy()
    features, expected = tail(trunk(PIXELS)), plain(normalised(PIXELS)).last_hidden_state[:, 0]
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    for each in (features, expected):
        each[:, 0].sum().backward()
    wanted = {name: p.grad for name, p in plain.named_parameters() if ".1." in name}
    found = {name: parameter.grad for name, parameter in tail.tuned().items()}
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


def test_more_blocks_than_there_are_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"--finetune 4: .* has 3 blocks"):
        split_encoder(tiny_encoder(tmp_path, "vit")[0], 4)


def test_a_network_whose_features_bypass_the_last_block_is_refused(tmp_path, monkeypatch):
    class Bypassed(torch.nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.chain = torch.nn.ModuleList(torch.nn.Conv2d(3, 3, 1) for _ in range(2))
            self.blocks = list(self.chain)

        def forward(self, x):
            early = self.chain[0](x)
            return (self.chain[1](early) + early).mean((2, 3))

    monkeypatch.setattr(splitting, "PlainEncoder", Bypassed)
    with pytest.raises(InputError, match="plain chain"):
        split_encoder(tiny_encoder(tmp_path, "vit")[0], 1)
