import importlib.util
import json
import re

import pytest
from support import ROOT

from headrace.agents.config import Schedule
from headrace.agents.spec import RunSpec
from headrace.core.errors import ConfigError
from headrace.experiment.config import replay_config
from headrace.experiment.resolution import resolve
from headrace.experiment.sources import gather, presets
from headrace.runs.folder import flatten


def load(source, *assignments):
    return resolve(gather(source, {}, assignments))[0]


@pytest.mark.parametrize("preset", [*presets(), *map(str, ROOT.glob("examples/*.yaml"))])
def test_a_resolved_preset_reads_back_the_same(preset, tmp_path):
    experiment = load(preset)
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    assert load(str(tmp_path / "config.yaml")) == experiment


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("replay.max_bytes", "64MB", 64_000_000),
        ("replay.max_bytes", "1GiB", 2**30),
        ("replay.max_bytes", "1.5 gb", 1_500_000_000),
        ("replay.max_bytes", "1e6", 1_000_000),
        ("algorithm.clip", "5e-4", 0.0005),
        ("steps", "1e6", 1_000_000),
        ("steps", "1_000_000", 1_000_000),
        ("target_return", "null", None),
    ],
)
def test_numbers_and_sizes_read_as_people_write_them(key, text, value, tmp_path):
    *groups, name = key.split(".")
    file = tmp_path / "run.yaml"
    file.write_text("env: CartPole-v1\n" + "".join(f"{g}:\n  " for g in groups) + f"{name}: {text}")
    for settings in (load(str(file)), load("cartpole", f"{key}={text}")):
        for part in key.split("."):
            settings = getattr(settings, part)
        assert settings == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(encoding, tmp_path):
    text = presets()["cartpole"].decode().replace("\n", "\r\n")
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    assert load(str(tmp_path / "run.yaml")) == load("cartpole")


def test_an_infinite_argument_reaches_the_actors_and_the_run_folder(tmp_path):
    wrapper = "{type: 'gymnasium.wrappers:ClipReward', args: {max_reward: .inf}}"
    experiment, spaces = resolve(gather("cartpole", {}, [f"env.wrappers=[{wrapper}]"]))
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    sent = RunSpec.from_metadata(experiment.spec(spaces).to_metadata(False))
    for env in (sent.env, load(str(tmp_path / "config.yaml")).env):
        assert env.wrappers[0].args == {"max_reward": float("inf")}


def test_stages_must_share_their_spaces():
    with pytest.raises(ConfigError, match="stage 1 of the curriculum: Its args change the spaces"):
        load(None, "env=own_envs:Recall-v0", "curriculum=[{args: {cues: 9}, at_steps: 1}]")


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        ("env=Pendulum-v1", "DQN needs Discrete or MultiDiscrete actions"),
        ("replay.max_steps=2000", "raise replay.max_steps to 2048"),
        ("replay.ratio_tolerance=10", "raise replay.ratio_tolerance to 68"),
    ],
)
def test_dqn_refuses_what_it_could_never_train(assignment, said):
    with pytest.raises(ConfigError, match=said):
        load("cartpole-dqn", assignment)


def test_the_server_works_out_the_learners_tables_from_the_same_file():
    raw = gather("cartpole-dqn", {}, [])
    tables = replay_config(raw).all_tables
    assert list(tables) == ["default", "reports"]
    # Only the default budget needs the spaces, which the server lacks.
    assert tables["default"] == resolve(raw)[0].replay.model_copy(update={"max_bytes": 256_000_000})


def test_set_wins_over_flags_and_flags_over_the_file():
    raw = gather("cartpole", {"steps": 5, "seed": 7, "env.id": None}, ["steps=9"])
    assert (raw["steps"], raw["seed"], raw["env"]["id"]) == (9, 7, "CartPole-v1")


def test_an_environment_alone_picks_the_network_from_its_spaces():
    assert load(None, "env=Acrobot-v1").network.type == "mlp"
    assert load(None, "env=procgen:bigfish").network.type == "attention"
    assert load(None, "env=atari:pong").network.type == "strips"
    assert load("starpilot-mini", "env.frame_stack=4").network.type == "attention"


def test_the_default_weight_decay_goes_with_the_default_optimiser():
    for named in ([], ["algorithm.optimizer=muon"]):
        assert load(None, "env=procgen:bigfish", *named).algorithm.weight_decay == 0.03
    adam = [None, "env=procgen:bigfish", "algorithm.optimizer=adam"]
    for chosen in (["starpilot"], ["starpilot-fast"], adam):
        assert load(*chosen).algorithm.weight_decay is None


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        (
            "algorithm.learning_rat=1",
            "Unknown setting 'algorithm.learning_rat'. Did you mean 'learning_rate'?",
        ),
        ("gamma=0.9", "Unknown setting 'gamma'. Did you mean 'algorithm.gamma'?"),
        ("replay.tables.default.max_byte=1", "Did you mean 'max_bytes'?"),
        ("replay.on_full=drop_oldest", "for 'replay.on_full'. Did you mean 'drop-oldest'?"),
        (
            "network.type=resnet",
            "should be mlp, nature, impala, impoola, patches, attention, strips, grid or an import",
        ),
        ("actor=4", "a group of settings, such as actor.count"),
        ("network.pooled=true", "width and pooled apply only to a CNN"),
        ("algorithm={type: impala, clip: 0.1}", "does not apply to impala"),
        ("algorithm.n_step=5", "n_step does not apply to ppo"),
        ("algorithm=bc", "behaviour cloning needs dataset.path"),
        ("algorithm=dqm", "should be bc, dqn, impala, ppg, ppo, sac or an import path"),
        ("env.args.table={1: 2}", "for 'env.args.table': should hold only numbers, text"),
        ("algorithm={type: impala, minibatch_steps: 16}", "minibatches are whole trajectories"),
        ("algorithm.learning_rate=fast", "'algorithm.learning_rate"),
        ("algorithm.entropy_weight={start: 1, stop: 0}", "setting 'algorithm.entropy_weight.stop'"),
        ("algorithm.entropy_weight={start: 1, end: 0, shape: exponential}", "start or end at 0"),
        ("learner.count=3", "actor.unroll (32) times learner.count (3)"),
        ("curriculum={args: {}}", "'curriculum': should be a list"),
        ("curriculum=[{args: {}}]", "a stage needs at_steps or at_return"),
        ("curriculum=[{args: {}, at_step: 1}]", "Did you mean 'at_steps'?"),
        ("curriculum=[{args: {gravity: 1}, at_steps: 1}]", "In stage 1 of the curriculum"),
        ("network.type=impala", "CartPole-v1 has no images"),
        ("replay.max_bytes=lots", "'replay.max_bytes': should be a size such as 64MB"),
        ("replay.max_bytes=0", "'replay.max_bytes'"),
        ("steps=1.5", "Bad value 1.5 for 'steps'"),
        ("steps=true", "should be a number"),
        ("algorithm.gamma=.nan", "'algorithm.gamma'"),
        ("algorithm.gamma=99", "less than or equal to 1"),
        ("algorithm.minibatch_steps=1000", "must be a multiple of minibatch_steps (1000)"),
        ("actor.unroll=100", "must be a multiple of actor.unroll (100)"),
        ("replay.max_steps=100", "a batch can never fit: raise replay.max_steps to 1024"),
        ("env.id=cartpole-v1", "Unknown environment 'cartpole-v1'. Did you mean 'CartPole-v1'?"),
        ("env.id=starpilot", "Did you mean 'procgen:starpilot'?"),
        ("env.id=procgen:starpilt", "Did you mean 'starpilot'?"),
        ("env.id=procgn:starpilot", "Did you mean 'procgen'?"),
        ("env.args.gravity=1", "unexpected keyword argument 'gravity'"),
        ("steps", "--set takes KEY=VALUE"),
        ("steps=[1", "Cannot read --set steps"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(assignment, said):
    with pytest.raises(ConfigError, match=re.escape(said)) as error:
        load("cartpole", "algorithm.batch_steps=1024", assignment)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("env: CartPole-v1\nsteps: 1\nsteps: 2", 'line 3: found duplicate key "steps"'),
        ("env: CartPole-v1\nalgorithm:\n\tepochs: 1", "line 3"),
        ("- cartpole", "should hold settings"),
        ("evn: CartPole-v1", "Did you mean 'env'?"),
        ("", "Say what to train"),
        ("env: {id: 'procgen:maze', args: {num_level: 1}}", "Did you mean 'num_levels'?"),
    ],
)
def test_a_bad_file_is_explained(text, said, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=re.escape(said)):
        load(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"max_items": 5, "min_size": 6}, "min_size is above max_items"),
        ({"sampler": "uniform", "on_full": "block"}, "nothing ever leaves"),
        ({"max_times_sampled": 4, "samples_per_insert": 2}, "stops both sides"),
        ({"samples_per_insert": 2}, "can never be reached"),
        ({"sampler": "uniform", "samples_per_insert": 8, "ratio_tolerance": 2}, "ratio_tolerance"),
        ({"max_bytes": "1MB", "tables": {"a": {}}}, "set replay.tables.NAME.max_bytes"),
    ],
)
def test_tables_that_could_only_deadlock_are_refused(table, said):
    with pytest.raises(ConfigError, match=said):
        replay_config({"replay": table})


@pytest.mark.parametrize(
    ("missing", "extra"), [({"torch"}, "train"), ({"procgen", "envpool"}, "procgen")]
)
def test_a_missing_extra_is_named_with_its_install_command(missing, extra, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name in missing else find(name, *a)
    )
    with pytest.raises(ConfigError, match=rf"pip install .*\[{extra}\]"):
        load("starpilot")


def test_bad_usage_exits_with_2_and_one_line(headrace, tmp_path):
    run = headrace("train", "cartpol")
    assert run.wait() == 2
    assert run.output == "Error: Unknown preset 'cartpol'. Did you mean 'cartpole'?\n"
    assert not (tmp_path / "runs").exists()


ALIASES = "\n".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 10 if n else 'x'}]" for n in range(10))
CHAIN = "\n".join(f"a{n}: &a{n} [{f'*a{n - 1}' if n else 'x'}]" for n in range(99))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (ALIASES, "with each alias written out"),
        (CHAIN, "nested 32 deep at most"),
        ("env: &e {args: *e}", "stands inside what it names"),
        ("steps: " + "[" * 2000, "nested 32 deep at most"),
        ("# " + "x" * 300_000, "may come to 250,000 bytes"),
        ("env: CartPole-v1\nsteps: " + "x" * 9000, "Bad value 'xxx"),
        ("env: CartPole-v1\nnetwork: {hidden: 1e6}", "Lower network.hidden"),
        ("env: CartPole-v1\nnetwork: {memory: gru, memory_size: 1e7}", "network.memory_size"),
        ("env: procgen:maze\nnetwork: {width: 1e5}", "Lower network.width"),
        ("env: CartPole-v1\nactor: {envs: 1e12}", "Lower actor.envs or actor.unroll"),
        ("env: CartPole-v1\nalgorithm: {batch_steps: 1e15}", "Lower algorithm.batch_steps"),
        ("env: CartPole-v1\nlearner: {threads: 1e12}", "'learner.threads'"),
        ("env: {id: CartPole-v1, frame_stack: 1e9}", "'env.frame_stack'"),
        (
            "env: CartPole-v1\nsteps: null\nalgorithm: {learning_rate: {start: 1, end: 0}}",
            "algorithm.learning_rate needs its own `steps`",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_absurd_settings_get_one_short_line(text, said, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=said) as refusal:
        load(str(tmp_path / "run.yaml"))
    assert re.fullmatch(r".{,400}", str(refusal.value))


def test_an_endless_file_and_an_endless_key_are_refused():
    with pytest.raises(ConfigError, match="may come to"):
        load("/dev/zero")
    with pytest.raises(ConfigError, match="nested 32 deep"):
        load("cartpole", "env.args" + ".a" * 5000 + "=1")


def test_names_may_be_in_capitals_and_null_takes_a_setting_back():
    settings = load("cartpole", "algorithm=PPO", "network={type: MLP, memory: LSTM}")
    assert (settings.algorithm.type, settings.network.type) == ("ppo", "mlp")
    settings = load("cartpole", "updates=3", "updates=null", "steps=null")
    assert (settings.steps, settings.updates) == (None, None)


RELEASED = json.loads((ROOT / "tests/formats/presets-1.json").read_text())


@pytest.mark.parametrize("preset", RELEASED)
def test_a_config_of_the_first_release_keeps_every_value(preset, tmp_path):
    """The file holds each preset as that release resolved and stored it."""
    released = RELEASED[preset]
    (tmp_path / "config.yaml").write_text(json.dumps(released))
    now = load(str(tmp_path / "config.yaml"))
    stored, opened = dict(flatten(released)), dict(flatten(now.model_dump(mode="json")))
    assert len(shared := stored.keys() & opened.keys() - {"format"}) > 40
    assert {key: opened[key] for key in shared} == {key: stored[key] for key in shared}
    assert (now.algorithm.optimizer, now.network.initial_deviation) == ("adam", None)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "procgen:maze"])
@pytest.mark.parametrize("agent", ["ppo", "ppg", "impala"])
def test_a_stored_config_takes_nothing_from_later_defaults(env, agent, tmp_path, monkeypatch):
    stored = load(None, f"env={env}", f"algorithm={agent}")
    (tmp_path / "config.yaml").write_text(stored.to_yaml())
    later = {
        "algorithm": {"optimizer": "adamw", "learning_rate": 0.5, "epochs": 9, "gamma": 0.5},
        "network": {"hidden": 7, "initial_deviation": 0.01, "normalize_observations": False},
        "actor": {"envs": 2, "unroll": 4},
    }
    monkeypatch.setattr(type(stored.algorithm), "defaults", classmethod(lambda *_: later))
    assert load(None, f"env={env}", f"algorithm={agent}").algorithm.epochs == 9
    assert load(str(tmp_path / "config.yaml")) == stored


@pytest.mark.parametrize(
    ("preset", "env", "agent"),
    [("cartpole", "CartPole-v1", "ppo"), ("cartpole-dqn", "CartPole-v1", "dqn")],
)
def test_a_preset_gets_the_same_defaults_as_its_environment(preset, env, agent):
    plain, named = load(None, f"env={env}", f"algorithm={agent}"), load(preset)
    assert (named.algorithm, named.network) == (plain.algorithm, plain.network)


def test_setting_the_learning_rate_changes_nothing_else():
    usual = load("cartpole").algorithm
    changed = load("cartpole", "algorithm.learning_rate=0.002").algorithm
    assert usual.optimizer == "muon"
    assert changed == usual.model_copy(update={"learning_rate": Schedule(start=0.002)})


@pytest.mark.parametrize(
    ("settings", "batch"),
    [
        (["learner.count=3"], 1536),
        (["algorithm.minibatch_steps=2048"], 2048),
        (["actor.unroll=100"], 6400),
        (["learner.fixed_lag=1", "actor.count=3"], 1536),
    ],
)
def test_the_default_batch_grows_to_fit_what_was_set(settings, batch):
    assert load(None, "env=CartPole-v1", *settings).algorithm.batch_steps == batch


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_the_default_rate_falls_unless_the_run_has_no_end_or_a_rate_is_given(agent):
    def rate(*settings):
        return load(
            None, "env=CartPole-v1", f"algorithm={agent}", *settings
        ).algorithm.learning_rate

    assert rate().end == 0
    assert (rate("steps=null").start, rate("steps=null").end) == (rate().start, None)
    assert rate("algorithm.learning_rate={start: 0.5}").end is None
