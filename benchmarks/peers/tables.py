"""The results as Markdown tables."""

from results import by_system, figure
from systems import SYSTEMS
from targets import TARGETS
from works import WORKS

_SPEED_COLUMNS = {
    "steps trained a second": ("steps_per_second", ",.0f"),
    "peak PSS, MiB": ("peak_pss_mib", ",.0f"),
    "launch to first update, s": ("first_update_seconds", ".1f"),
}


def markdown(rows):
    sections = []
    for name, work in WORKS.items():
        if groups := by_system(rows, name):
            sections.append((_speed if work.goal is None else _learning)(work, groups))
    return "\n\n".join(filter(None, [*sections, _targets(rows)]))


def _table(title, header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def _speed(work, groups):
    def spread(runs, key, form):
        median, low, high, _ = figure(runs, key)
        return f"{median:{form}} ({low:{form}}\N{EN DASH}{high:{form}})"

    lines = [
        [SYSTEMS[name].label, *(spread(runs, *c) for c in _SPEED_COLUMNS.values()), str(len(runs))]
        for name, runs in groups.items()
    ]
    title = f"{work.title}: median (min\N{EN DASH}max)"
    return _table(title, ["system", *_SPEED_COLUMNS, "rounds"], lines)


def _learning(work, groups):
    def outcome(run):
        if run["reached"]:
            return f"{run['seconds']:.1f} s"
        last = "none" if run["mean_return"] is None else f"{run['mean_return']:.2f}"
        return f"not reached by {run['seconds']:.0f} s, return {last}"

    seeds, lines = sorted({run["seed"] for runs in groups.values() for run in runs}), []
    for name, runs in groups.items():
        time, outcomes = figure(runs, "seconds"), {run["seed"]: outcome(run) for run in runs}
        median = f"{'> ' * time.is_lower_bound}{time.median:.1f} s"
        lines.append([SYSTEMS[name].label, median, *(outcomes.get(s, "not run") for s in seeds)])
    title = f"{work.title}: launch to a mean return of {work.goal:g}"
    return _table(title, ["system", "median", *(f"seed {seed}" for seed in seeds)], lines)


def _targets(rows):
    lines = []
    for target in TARGETS:
        if judgement := target.judge(rows):
            rival, ratio, verdict = judgement
            wanted = f"{'at least' if target.more_is_better else 'at most'} {target.ratio:g}"
            lines.append([target.title, SYSTEMS[rival].label, ratio, wanted, verdict])
    header = ["measure", "against", "ratio of medians", "target", "verdict"]
    return _table("Targets", header, lines) if lines else ""
