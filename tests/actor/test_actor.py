"""Real actors, with this process in the learner's place."""

from rollouts import CPU, make_job
from support import wait_until

from headrace.agents.factory import make_policy
from headrace.core.spaces import EnvConfig
from headrace.learner.model import Snapshot
from headrace.nets.config import NetworkConfig


def spec_for(env_id, *settings):
    return make_job(env_id, "actor={envs: 2, unroll: 4}", *settings).spec


def publish(client, spec, version, action, finished=False):
    network = make_policy(spec, CPU).requires_grad_(False)
    network.action_head.bias[action] = 100
    data = Snapshot(network.state_dict()).to_bytes()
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


def test_a_new_stage_reaches_a_running_actor(serve, headrace, connect):
    server = serve(max_items=4)
    client = connect(server, timeout=60)
    stage = "curriculum=[{args: {max_episode_steps: 2}, at_steps: 1}]"
    job = make_job("CartPole-v1", "actor={envs: 2, unroll: 4}", stage)
    headrace("actor", "--replay", server.address)
    for stage, cut in enumerate(([False] * 4, [False, True] * 2)):
        publish(client, job.spec_at(stage), 1 + stage, action=0)
        while (data := client.sample("default", 1).data)["stage"] != stage:
            pass
        assert data["truncated"][0].tolist() == cut


def test_an_actor_imports_only_what_its_command_line_allows(serve, headrace, connect, tmp_path):
    server, spec = serve(), spec_for("CartPole-v1")
    for module in "abcd":
        (tmp_path / f"{module}.py").write_text("open('imported', 'w')")
    env = EnvConfig(id="a:CartPole-v1", wrappers=[{"type": "b:Wrapper"}, {"type": "c:Wrapper"}])
    spec = spec.model_copy(update={"env": env, "network": NetworkConfig(type="d:Network")})
    connect(server).publish_weights(Snapshot({}).to_bytes(), 1, metadata=spec.to_metadata(False))
    actor = headrace("actor", "--replay", server.address, "--allow-import", "c")
    assert actor.wait() == 2
    assert "import 'a', 'b', 'd'. " in actor.output
    assert "--allow-import" in actor.output
    assert not (tmp_path / "imported").exists()
