"""What is said of a run: its limit, and warnings."""

import logging

import pytest

from headrace.client.fleet import Fleet, Member, ShardView
from headrace.core import vitals as time_split
from headrace.core.spaces import Head, Spaces
from headrace.launch.process import Log
from headrace.learner.diagnosis import diagnose
from headrace.learner.health import LearningHealth, ProcessHealth


def member(name="a", age=1, memory=1e8, **shares):
    times = {f"time/{key}": share for key, share in shares.items()}
    return Member(name, age, times | {"memory_bytes": memory}, {})


FEEDER = member(table_full=0, sending=0, environment=0.9, inference=0)
TAKES_TURNS = Member("rank", 0, {"time/waiting": 0.45, "takes_turns": 1}, {})


def fleet(waiting=0.0, table_full=0.0, sending=0.0, environment=0.0, busy=0.1, **changes):
    actor = member(table_full=table_full, sending=sending, environment=environment, inference=0.1)
    parts = {
        "shards": {"s:1": ShardView(busy, 10**8, 0)},
        "actors": [actor] * 4,
        "ranks": [member(waiting=waiting, ranks=0)],
    }
    return Fleet(tables={}, **parts | changes)


@pytest.mark.parametrize(
    ("view", "limit", "wanted", "said"),
    [
        (fleet(0.02, table_full=0.75), "learner", 1, "waits for data 2% of the time"),
        (fleet(0.5, environment=0.9), "actors", 8, "Environments take 90%"),
        (fleet(0.99), "actors", 16, "Inference takes 10%"),
        (fleet(0.5, actors=[FEEDER]), "actors", 2, "dataset takes 90% of their time: run 2 feed"),
        (fleet(0.9, sending=0.9), "network", 4, "replay is only 10% busy"),
        (fleet(0.9, table_full=0.9), "network", 4, "actors wait 90%"),  # a slow link to the learner
        (fleet(table_full=0.6, ranks=[TAKES_TURNS]), "learner", 3, "waits for data 45%"),
        (fleet(0.9, sending=0.9, busy=0.95), "replay", 4, "a shard is 95% busy"),
        (fleet(shards={"s:1": ShardView(0, 1, 0), "s:2": None}), "replay", 4, "no answer from s:2"),
        (fleet(actors=[member(age=20)]), "actors", 1, "none is running"),
        (fleet(ranks=[member(waiting=0, ranks=0.6)], table_full=1), "learner", 1, "on each other"),
        (fleet(0, table_full=1e308, sending=1e308), "learner", 1, "actors wait 100%"),
        (fleet(0.02), "actors", 5, "run 5 actors"),
        (fleet(1, actors=[member()]), "actors", 1, "none has taken a step"),
        (fleet(ranks=[member()]), None, 4, "too early"),
        (fleet(ranks=[]), None, 0, "No learner"),
        (fleet(is_finished=True), None, 0, "finished"),
    ],
)
def test_the_limit_is_named_with_its_evidence(view, limit, wanted, said):
    found = diagnose(view)
    assert (found.limit, found.actors_wanted) == (limit, wanted)
    assert said in found.text


def test_time_shares_span_whole_updates_and_leave_start_up_out(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time_split.time, "monotonic", lambda: now[0])
    clock, seen = time_split.TimeSplit(time_split.RANK_ACTIVITIES), []
    for waiting in (200, 20, 20, 20, 20):
        for activity, seconds in (("waiting", waiting), ("update", 60)):
            clock.begin(activity)
            for _ in range(seconds // 2):
                now[0] += 2
                seen.append(clock.recent().get("time/waiting"))
        clock.steps, clock.updates = clock.steps + 80, clock.updates + 1
    assert seen[:130] == [None] * 130
    assert all(0.1 < share < 0.45 for share in seen[-80:])


def findings(kind, values, head="choice", key=None, is_on_policy=True):
    spaces = Spaces(observations={}, actions={"action": Head(kind=head, size=3)})
    learning = LearningHealth(spaces, is_on_policy)
    return [learning.examine({"policy_lag": 2, key or kind: value})[kind] for value in values]


def test_a_collapse_of_entropy_is_noticed_but_not_a_gaussians_narrowing():
    *healthy, collapsed = findings("entropy", [5.6, 3, 0.8, 0.13])
    assert healthy == [None] * 3
    assert "entropy fell from 5.6 to 0.13" in collapsed
    assert findings("entropy", [0.13, 0.005]) == [None] * 2  # a head that is mostly masked
    assert findings("entropy", [1.4, 0, -2], head="continuous") == [None] * 3


def test_a_spike_of_the_value_loss_is_noticed_but_not_a_ripple_near_zero():
    *healthy, spike, after = findings("value_loss", [50, *[1e-4, 0.1, 1e-4] * 5, 1400, 0.1])
    assert not any([*healthy, after])
    assert "spiked to 1,400" in spike


@pytest.mark.parametrize(("is_on_policy", "warned"), [(True, [6, 60]), (False, [60])])
def test_the_value_loss_of_replayed_data_may_leap_further(is_on_policy, warned):
    losses = [*[0.3] * 10, 6, 60]
    found = findings("value_loss", losses, is_on_policy=is_on_policy)
    assert [loss for loss, warning in zip(losses, found, strict=True) if warning] == warned


def test_growing_lag_is_noticed_but_not_a_queue_that_fills_at_the_start():
    found = findings("lag", [0, 1, 2, 3, 4, 5, 6, *[7] * 30, *range(8, 30)], key="policy_lag")
    assert not any(found[:45])
    assert "Policy lag grew from 7.0 to 24.5" in found[-1]


def test_silent_actors_are_named():
    found = ProcessHealth().examine(fleet(actors=[member("up"), member("gone", age=16)]), 0, 0)
    assert "1 of 2 actors went silent, such as gone." in found["silent_actors"]


@pytest.mark.parametrize(
    ("size_at", "is_leak"),
    [
        (lambda t: 1e8 + 1e6 * t + 5e7 * (t % 7), True),
        (lambda t: 1e8 + 2e7 * min(t, 50), False),
        (lambda t: 1e8 + 1e8 * (t % 20), False),
    ],
)
def test_a_leak_is_told_from_a_warm_up_and_from_a_sawtooth(size_at, is_leak):
    processes = ProcessHealth()
    views = (fleet(actors=[member("a", memory=size_at(t))]) for t in range(300))
    found = [processes.examine(view, t, t // 10)["memory"] for t, view in enumerate(views)]
    assert not any(found[:200])
    assert any(found) == is_leak
    assert not is_leak or "actor a keeps growing" in found[-1]


def test_a_repeated_warning_is_counted(capsys):
    logger = logging.Logger("counted")
    logger.addHandler(Log(None))
    for number in range(150):
        logger.warning("Lag is %d.", number, extra={"kind": "lag"})
    assert capsys.readouterr().err.splitlines() == [
        "Lag is 0.",
        "Lag is 9. (10 times so far)",
        "Lag is 99. (100 times so far)",
    ]


def on_two_cores(busy, rank, actor, actors_machine=1.0):
    """A run whose learner is the limit. Amounts are in cores."""

    def measured(member, own, machine):
        load = {"machine": machine, "cpu/cores": 2, "cpu/busy": busy, "cpu/own": own, "steps": 9}
        return Member(member.name, 1, member.values | load, {})

    view = fleet(table_full=0.7, busy=0.05)
    ranks = [measured(view.ranks[0], rank, 1.0)]
    return fleet(ranks=ranks, actors=[measured(view.actors[0], actor, actors_machine)], busy=0.05)


@pytest.mark.parametrize(
    ("view", "said"),
    [
        (on_two_cores(2.0, 0.75, 0.2), "cores are taken: other programs use 1.0 of the 2 that a"),
        (on_two_cores(2.0, 1.0, 0.95, actors_machine=2.0), "cores are taken"),
        (on_two_cores(2.0, 1.0, 0.95), "To go faster, use more cores or a GPU"),
        (on_two_cores(1.3, 0.5, 0.1), "To go faster, add ranks"),
    ],
)
def test_more_ranks_are_advised_only_where_there_are_cores_for_them(view, said):
    assert said in diagnose(view).text
    health = ProcessHealth()
    at_first, later = (health.examine(view, now, 0)["cores"] for now in (0, 6))
    assert at_first is None
    assert (later is not None) == ("taken" in said)


def test_an_error_within_the_size_of_the_action_values_is_no_spike():
    health = LearningHealth(Spaces(observations={}, actions={}), is_on_policy=False)
    losses = [*[0.3] * 10, 1300, 9000]
    found = [health.examine({"value_loss": each, "action_value": -50}) for each in losses]
    assert [bool(each["value_loss"]) for each in found[-2:]] == [False, True]
