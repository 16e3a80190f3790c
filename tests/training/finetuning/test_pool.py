import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from slidesurv import InputError
from slidesurv.encoders.splitting import split_encoder
from slidesurv.models.mhattnsurv import MHAttnSurv
from slidesurv.training.finetuning.pool import LiveBank, Pool
from slidesurv.training.loss import cox_loss
from tests.encoders.tiny_encoders import tiny_encoder

CPU = torch.device("cpu")


def live_bank(folder, kind, patients=6, size=8):
    trunk, tail = split_encoder(tiny_encoder(folder, kind)[0], 2)
    pool, stored = Pool(folder, size), []
    for patient in range(patients):
        pixels = 255 * torch.rand(size, 64, 64, 3) * torch.rand(size, 1, 1, 3)
        stored.append(trunk(pixels).bfloat16().contiguous())
        save_file({"activations": stored[-1]}, pool.path(patient))
    bank = LiveBank(pool, [f"p{n}" for n in range(patients)], 32, tail, 2, torch.float32)
    return bank, tail, torch.cat(stored)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_chunks_give_the_gradients_of_the_whole_risk_set(tmp_path, kind):
    bank, tail, activations = live_bank(tmp_path, kind)
    rows = bank.starts[:, None] + np.random.default_rng(0).integers(8, size=(6, 5))
    network = MHAttnSurv(32, 4).eval()
    parameters = [*tail.tuned().values(), *network.parameters()]

    def gradients(features):
        loss = cox_loss(network(features), torch.arange(6.0), torch.ones(6, dtype=torch.bool))
        return torch.autograd.grad(loss, parameters)

    whole = gradients(tail(activations[rows.ravel()]).view(6, 5, 32))
    assert whole[0].abs().max() > 1e-4
    for bank.chunk in (1, 7, 100):
        torch.testing.assert_close(gradients(bank.take(rows, CPU)), whole, atol=2e-6, rtol=1e-3)


def test_what_is_kept_for_the_backward_pass_is_one_chunks_worth(tmp_path):
    bank, _, _ = live_bank(tmp_path, "vit")
    bank.chunk = 4

    def kept(count):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            bank.take(np.arange(count), CPU)
        return sum(sizes)

    assert kept(48) < 1.01 * kept(4)


def test_a_disk_that_is_too_small_is_refused_beforehand(tmp_path):
    values = shutil.disk_usage(tmp_path).free // 100
    with pytest.raises(InputError, match="GB are free"):
        Pool(tmp_path / "pool", 48).require_room(400, values)
