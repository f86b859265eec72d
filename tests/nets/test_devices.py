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
