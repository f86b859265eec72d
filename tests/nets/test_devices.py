import collections

import pytest
import torch

from headrace.nets import devices


@pytest.mark.parametrize(
    ("wanted", "files", "visible", "built_for", "said"),
    [
        ("auto", ["nvidia0"], "0", None, "built without CUDA"),
        ("auto", ["nvidia3"], "0", "13.0", "a driver for CUDA 13.0"),
        ("auto", ["nvidia0"], "", None, ""),
        ("auto", ["nvidiactl"], "0", None, ""),
        ("cpu", ["nvidia0"], "0", None, ""),
    ],
)
def test_falling_back_to_the_cpu_beside_a_gpu_is_said(
    monkeypatch, tmp_path, caplog, wanted, files, visible, built_for, said
):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.choose_device(wanted, "learner.device").type == "cpu"
    assert said in caplog.text
    assert ("set learner.device to cpu" in caplog.text) == bool(said)


def test_choosing_a_gpu_does_not_make_cudnn_tune_for_each_batch_size(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with torch.backends.cudnn.flags(benchmark=False):
        assert devices.choose_device("auto", "actor.device").type == "cuda"
        assert not torch.backends.cudnn.benchmark
        devices.tune_convolutions()
        assert torch.backends.cudnn.benchmark


Bounds = collections.namedtuple("Bounds", "low high")


class Fourier(torch.nn.Module):
    """Holds tensors in each way that `Module.to` overlooks."""

    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["observation"][0], 4)
        self.register_buffer("gain", torch.ones(4))
        self.phases = torch.rand(4)
        self.nested = {"scales": [torch.rand(4)], "bounds": Bounds(-torch.ones(4), torch.ones(4))}
        self.aliases = (self.phases, self.gain, self.layer.bias)

    def forward(self, inputs):
        waves = (self.layer(inputs["observation"]) + self.phases).sin() * self.nested["scales"][0]
        return waves.clamp(self.nested["bounds"].low, self.nested["bounds"].high)


def test_tensors_outside_the_state_follow_the_network_to_its_device():
    network = torch.nn.Sequential(Fourier({"observation": (3,)}), torch.nn.LSTM(4, 4))
    saved = list(network.state_dict())
    fourier = devices.move_to(network, torch.device("meta"))[0]
    assert fourier({"observation": torch.zeros(2, 3, device="meta")}).shape == (2, 4)
    assert fourier.nested["bounds"].low.is_meta
    originals = (fourier.phases, fourier.gain, fourier.layer.bias)
    assert list(map(id, fourier.aliases)) == list(map(id, originals))
    assert list(network.state_dict()) == saved
