import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from slidesurv.encoders.presets import find_preset
from slidesurv.encoders.weights import locate_weights, weights_sha256
from slidesurv.errors import InputError

STATE = {"conv.weight": torch.arange(6.0).view(2, 3), "bn.bias": torch.ones(2)}


def test_the_hash_follows_the_tensors_and_not_the_file(tmp_path):
    save_file(STATE, tmp_path / "plain")
    save_file({name: t.bfloat16() for name, t in STATE.items()}, tmp_path / "narrow")
    extras = {"fc.weight": torch.ones(3), "bn.num_batches_tracked": torch.tensor(5)}
    torch.save(STATE | extras, tmp_path / "with-head")
    torch.save({"state_dict": {f"module.{k}": t for k, t in STATE.items()}}, tmp_path / "wrapped")
    assert len({weights_sha256(path) for path in tmp_path.iterdir()}) == 1

    save_file(STATE | {"bn.bias": torch.tensor([1, 1.000001])}, tmp_path / "other-value")
    save_file(STATE | {"bn.bias": torch.ones(1, 2)}, tmp_path / "other-shape")
    assert len({weights_sha256(path) for path in tmp_path.iterdir()}) == 3


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("<html>Sign in</html>"),
        lambda path: path.touch(),
        lambda path: (save_file(STATE, path), os.truncate(path, 100)),
        lambda path: torch.save(torch.nn.Linear(1, 1), path),
        lambda path: torch.save([1, 2], path),
    ],
)
def test_a_file_that_holds_no_weights_is_named(tmp_path, write):
    write(tmp_path / "odd.pth")
    with pytest.raises(InputError, match=r"odd\.pth: cannot be read as an encoder's weights"):
        weights_sha256(tmp_path / "odd.pth")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="gone: there is no such file"):
        locate_weights(find_preset("resnet18"), tmp_path / "gone")


def test_a_failed_download_says_what_to_do_and_a_cached_copy_needs_no_request(tmp_path):
    requests = []

    class Refusing(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(403)

        do_GET = do_HEAD

    def locate():
        code = (
            "from slidesurv.encoders import presets, weights\n"
            "print(weights.locate_weights(presets.find_preset('resnet18'), None))"
        )
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env = kept | hub | {"no_proxy": "127.0.0.1"}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert "pass that as --encoder-weights FOLDER" in locate().stderr
        assert set(requests) == {"/timm/resnet18.tv_in1k/resolve/main/model.safetensors"}

        requests.clear()
        cache, revision = tmp_path / "hub/models--timm--resnet18.tv_in1k", "a" * 40
        cached = cache / "snapshots" / revision / "model.safetensors"
        for path in (cached, cache / "refs/main"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(revision)
        assert locate().stdout.strip() == str(cached)
        assert requests == []
        server.shutdown()
