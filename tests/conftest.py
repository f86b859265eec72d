import contextlib
import gc
import itertools
import json
import re

import hypothesis
import pytest
import torch
from support import HEADRACE, Program, Proxy

from headrace.client import Client

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # a second thread only spins, on a core that another process needs


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that starts processes without the fixtures below carries the mark itself."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "launch" in item.fixturenames or parameters.get("processes"):
            item.add_marker(pytest.mark.processes)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that the tests have imported


@pytest.fixture(autouse=True)
def _hide_the_gpu(request, monkeypatch):
    """From all but the tests for it, so that the rest do the same on every machine."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def launch(tmp_path, cleanup):
    numbers = itertools.count()

    def launch(*command, **variables):
        program = Program(command, tmp_path, tmp_path / f"{next(numbers)}.log", variables)
        cleanup.callback(program.destroy)
        return program

    return launch


@pytest.fixture
def headrace(launch):
    return lambda *arguments, **variables: launch(*HEADRACE, *arguments, **variables)


@pytest.fixture
def serve(headrace):
    """Starts a replay server. Keywords are its settings."""

    def serve(*flags, listen="127.0.0.1:0", **settings):
        assignments = [f"--set=replay.{key}={json.dumps(v)}" for key, v in settings.items()]
        server = headrace("replay", "--listen", listen, *flags, *assignments)
        server.expect("Listening on")
        server.address = re.search(r"Listening on (\S+)", server.output)[1]
        return server

    return serve


@pytest.fixture
def connect(cleanup):
    def connect(*servers, timeout=20, **options):
        addresses = [getattr(server, "address", server) for server in servers]
        return cleanup.enter_context(Client(addresses, timeout=timeout, **options))

    return connect


@pytest.fixture
def proxy(cleanup):
    return lambda server: cleanup.enter_context(contextlib.closing(Proxy(server.address)))
