"""The results as Markdown tables."""

from results import by_system, figure
from systems import SYSTEMS
from targets import TARGETS
from works import WORKS

_SPEED_COLUMNS = {
    "steps trained a second": ("steps_per_second", ",.0f"),
    "peak PSS, MiB": ("peak_pss_mib", ",.0f"),
    "launch to first update, s": ("first_update_seconds", ".1f"),
    "final return": ("final_return", ".0f"),
    "share of the arithmetic limit": ("share_of_limit", ".1%"),
}


def markdown(rows):
    sections = []
    for name, work in WORKS.items():
        if groups := by_system(rows, name):
            sections.append((_speed if work.goal is None else _learning)(work, groups))
            sections.append(_limit(groups))
    return "\n\n".join(filter(None, [*sections, _targets(rows)]))


def _table(title, header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def _speed(work, groups):
    def spread(runs, key, form):
        if any(run.get(key) is None for run in runs):
            return ""
        median, low, high, _ = figure(runs, key)
        return f"{median:{form}} ({low:{form}} to {high:{form}})"

    columns = {
        title: column
        for title, column in _SPEED_COLUMNS.items()
        if any(spread(runs, *column) for runs in groups.values())
    }
    lines = [
        [SYSTEMS[name].label, *(spread(runs, *c) for c in columns.values()), str(len(runs))]
        for name, runs in groups.items()
    ]
    title = f"{work.title}: median (least to most)"
    return _table(title, ["system", *columns, "rounds"], lines)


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
        each = [outcomes.get(seed, "not run") for seed in seeds]
        is_counted = all(run.get("share_of_limit") for run in runs)
        share = f"{figure(runs, 'share_of_limit').median:.1%}" if is_counted else ""
        lines.append([SYSTEMS[name].label, median, *each, share])
    title = f"{work.title}: launch to a mean return of {work.goal:g}"
    header = ["system", "median", *(f"seed {seed}" for seed in seeds)]
    return _table(title, [*header, "share of the arithmetic limit"], lines)


def _limit(groups):
    runs = [run for run in groups.get("headrace", ()) if run.get("flops_per_step")]
    if not runs:
        return ""
    flops, rate = figure(runs, "flops_per_step").median, figure(runs, "matrix_rate").median
    return (
        f"Headrace's step needs {flops / 1e6:,.2f} MFLOP, and the cores multiply matrices at "
        f"{rate / 1e9:.0f} GFLOP/s: the limit is {rate / flops:,.0f} steps a second."
    )


def _targets(rows):
    lines = []
    for target in TARGETS:
        if judgement := target.judge(rows):
            rival, ratio, verdict = judgement
            wanted = f"{'at least' if target.more_is_better else 'at most'} {target.ratio:.3g}"
            lines.append([target.title, SYSTEMS[rival].label, ratio, wanted, verdict])
    header = ["measure", "against", "ratio of medians", "target", "verdict"]
    return _table("Targets", header, lines) if lines else ""
