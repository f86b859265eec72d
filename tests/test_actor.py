"""Real actors, with this process in the learner's place."""

import safetensors.torch
import torch
from support import wait_until

from headrace.envs.registry import find_spaces
from headrace.learner.publisher import copy_weights
from headrace.policy.networks import make_policy
from headrace.policy.spec import RunSpec


def spec_for(env_id):
    return RunSpec(
        env={"id": env_id},
        spaces=find_spaces(env_id, {}),
        network={},
        actor={"envs": 2, "unroll": 4},
        gamma=0.9,
        seed=0,
    )


def publish(client, spec, version, action, finished=False):
    policy = make_policy(spec.network, spec.spaces)
    with torch.no_grad():
        policy.policy[-1].bias[action] = 100
    data = safetensors.torch.save(copy_weights(policy))
    client.publish_weights(data, version, metadata=spec.to_metadata(finished))


def test_weights_that_force_an_action_change_what_every_actor_does(serve, headrace, connect):
    server = serve(max_items=8)
    client, spec = connect(server, timeout=60), spec_for("toy_envs:Counting-v0")
    flags = ("actor", "--replay", server.address, "--allow-import", "toy_envs")
    actors = [headrace(*flags) for _ in range(2)]

    def delivered():
        return {name: p.delivered for name, p in client.stats()["default"].producers.items()}

    for version, action in ((1, 2), (2, 1), (3, 3)):
        publish(client, spec, version, action)

        def is_obeyed(version=version, action=action):
            batch = client.sample("default", 4)
            # The environment echoes the action that it was given, except where it was reset.
            went_on = ~(batch.data["terminated"] | batch.data["truncated"])
            echoes = batch.data["observation"][:, 1:, 2][went_on]
            current = batch.data["policy_version"] == version
            assert (batch.data["action"][current] == action).all()
            return current.all() and (echoes == action).all()

        def both_obey():
            before = delivered()
            obeyed = all([is_obeyed() for _ in range(10)])  # noqa: C419
            after = delivered()
            return obeyed and sum(after[name] > before.get(name, 0) for name in after) == 2

        wait_until(both_obey, 60)

    publish(client, spec, 4, 0, finished=True)
    assert [actor.wait(10) for actor in actors] == [0, 0]
    assert [actor.output.splitlines()[-1] for actor in actors] == [
        "Actor ended: the run has finished."
    ] * 2


def test_actors_of_one_run_play_different_episodes(serve, headrace, connect):
    server = serve(max_items=400)
    client = connect(server)
    publish(client, spec_for("CartPole-v1"), 1, action=0)
    starts = []
    for _ in range(2):
        actor = headrace("actor", "--replay", server.address)
        starts += client.sample("default", 2, timeout=60).data["observation"][:, 0].tolist()
        assert actor.stop() == 0
        if queued := client.stats()["default"].queued:
            client.sample("default", queued)
    assert len({tuple(start) for start in starts}) == 4


def test_an_actor_imports_only_what_its_command_line_allows(serve, headrace, connect, tmp_path):
    server = serve()
    (tmp_path / "marker.py").write_text("open('imported', 'w')")
    spec = spec_for("CartPole-v1")
    spec = spec.model_copy(update={"env": spec.env.model_copy(update={"id": "marker:CartPole-v1"})})
    publish(connect(server), spec, 1, action=0)
    actor = headrace("actor", "--replay", server.address)
    assert actor.wait() == 2
    assert "'marker'" in actor.output
    assert "--allow-import" in actor.output
    assert not (tmp_path / "imported").exists()
