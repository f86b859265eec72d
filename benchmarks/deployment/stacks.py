"""Trains CartPole with what compose and Kustomize render: two shards, two nodes, TLS and tokens.

Run images.py first. Needs root, docker-compose, kubectl, prometheus, dnsmasq and openssl.
"""

import argparse
import json
import time

from checks import add_work_option, check, copy_with_secrets, fresh_folder, load_yaml
from hosts import wait_until
from plans import from_compose, from_kubernetes
from queries import check_queries
from stack import deployed


def target_of(docker):
    return load_yaml((docker / "inputs/experiment.yaml").read_text())[0]["target_return"]


def slow_actors(stack, rate="300kbit"):
    """Keeps the run from ending before it has been looked at."""
    for name in stack.named("actor"):
        stack.hosts[name].shape(rate)


def check_running(stack):
    stack.wait_until_healthy(*stack.plan.specs)
    print("ok    every container passes its health check or probes")
    actor, status = stack.named("actor")[0], ("headrace", "status", "--json")
    planned = [len(stack.named(role)) for role in ("replay", "learner", "actor")]

    def counts():
        code, said = stack.execute(actor, *status)
        return code == 0 and [len(json.loads(said)[key]) for key in ("shards", "ranks", "actors")]

    wait_until(lambda: counts() == planned, "status to list everything")
    print("ok    status lists {} shards, {} ranks and {} actors".format(*planned))
    code, said = stack.execute(actor, *status, HEADRACE_TOKEN="wrong")
    check(code and "token" in said, "a wrong token is refused", said)
    code, said = stack.execute(actor, *status, HEADRACE_TLS_CA="")
    check(code and "cannot reach" in said, "so is a client without TLS", said)


def try_compose(images, folder):
    docker = copy_with_secrets(folder)
    overrides = ["compose.tls.yaml", "compose.two-nodes.yaml"]
    plan = from_compose(docker, overrides, images, folder, actors=3)
    with deployed(plan, folder) as stack:

        def up(*names):
            stack.start(*stack.named("replay"))
            stack.wait_until_healthy(stack.named("replay")[0])  # depends_on
            stack.start(*stack.named("learner"), *names)

        def check_all_stop(claim):
            exits = {name: each.wait(300) or each.exits for name, each in stack.containers.items()}
            check(all(each == [0] for each in exits.values()), claim, exits)

        *first, added = stack.named("actor")
        slow_actors(stack)
        up(*first)
        stack.wait_for_an_update(600)
        stack.start(added)  # --scale actor=3
        check_running(stack)
        check_queries(stack, docker / "monitoring")
        slow_actors(stack, None)
        stack.check_target(target_of(docker))
        ended = time.monotonic()
        check_all_stop("every container exits 0 by itself, and none restarts")
        print(f"      the last, {time.monotonic() - ended:.0f} s after the learner")
        updates = stack.updates()
        up(*first, added)
        check_all_stop("a second `up` also ends by itself")
        check(stack.updates() == updates, "and trains no further")
        stack.check_nothing_runs()


def try_kubernetes(images, folder):
    docker = copy_with_secrets(folder)
    plan = from_kubernetes(docker / "kubernetes/overlays/cpu-two-nodes", images, folder)
    with deployed(plan, folder) as stack:
        slow_actors(stack)
        stack.start(*plan.specs)
        stack.wait_for_an_update(600)
        check_running(stack)
        slow_actors(stack, None)
        stack.check_target(target_of(docker))
        actors = [stack.containers[name] for name in stack.named("actor")]
        wait_until(lambda: all(actor.exits for actor in actors), "the actors to exit")
        stack.wait_until_healthy(*stack.named("actor"))
        time.sleep(10)
        exits = [actor.exits for actor in actors]
        check(all(each == [0] for each in exits), "actors exit 0 once, and then idle", exits)
        exits = stack.stop(*stack.named("actor"), *stack.named("replay"))
        check(not any(exits), "SIGTERM ends actors and shards within their grace periods", exits)
        stack.check_nothing_runs()


def main():
    trials = {"compose": try_compose, "kubernetes": try_kubernetes}
    parser = argparse.ArgumentParser(description=__doc__)
    add_work_option(parser)
    parser.add_argument("--only", choices=trials)
    options = parser.parse_args()
    for name in [options.only] if options.only else trials:
        print(name)
        trials[name](options.work / "images", fresh_folder(options.work / name))


if __name__ == "__main__":
    main()
