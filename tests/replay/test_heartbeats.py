"""Heartbeats, as the server keeps them."""

import pytest
from support import wait_until

from headrace.client import RefusedError
from headrace.client.fleet import fetch_status, send_heartbeat
from headrace.proto import replay_pb2 as pb
from headrace.replay.state import Heartbeats


def test_heartbeats_need_their_roles_token_and_stay_text(serve, connect, headrace):
    server = serve("--token", "learner-token", "--actor-token", "actor-token")
    actor, learner = (connect(server, token=f"{role}-token") for role in ("actor", "learner"))
    with pytest.raises(RefusedError, match="actor's token"):
        send_heartbeat(actor, "r", True, {}, {}, 5)
    with pytest.raises(RefusedError, match="2,048 bytes at most"):
        send_heartbeat(actor, "a", False, {}, {"kind": "x" * 3000}, 5)
    send_heartbeat(actor, "[bold]a", False, {"steps_per_second": 1234}, {}, 5)
    send_heartbeat(learner, "r", True, {"rank": 0}, {"lag": "\x1b[2J[/red]"}, 5)
    watch = headrace("status", "--replay", server.address, "--watch", "--token", "actor-token")
    wait_until(lambda: watch.output.count("[bold]a    1,234") >= 2)
    assert watch.stop() == 0
    assert "\nWarning: ?[2J[/red]\n" in watch.output
    send_heartbeat(actor, "[bold]a", False, None, {}, 5)
    assert fetch_status(actor, 5).actors == []


def test_heartbeats_are_bounded_go_silent_and_are_forgotten():
    now = [0]
    beats = Heartbeats(3, lambda: now[0])
    beats.record(pb.Heartbeat(name="rank", is_rank=True))
    for name in "abcdb":
        now[0] += 10
        beats.record(pb.Heartbeat(name=name))
    ages = {beat.name: beat.age_seconds for beat in beats.recent()}
    assert (ages, beats.count_actors()) == ({"rank": 50, "c": 20, "d": 10, "b": 0}, (2, 1))
    now[0] += 115
    assert [beat.name for beat in beats.recent()] == ["b"]
