"""Training from outside simulators: in JavaScript, in real time, its latency and its scale.

    python benchmarks/simulators.py javascript|realtime|latency|scale

Each line printed is JSON. The exit status is 1 if the benchmark missed its goal.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import gc
import json
import multiprocessing
import queue
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
import uvloop
from harness import peak_rss_mb, rss_mb, started

from headrace.client import AsyncPolicyClient, Client, PolicyClient, RunFinishedError
from headrace.core.system import raise_file_limit
from headrace.proto import policy_pb2 as pb
from headrace.proto.policy_pb2_grpc import PolicyStub

NODE = Path(__file__).resolve().parent.parent / "examples/node"
HEADRACE = (sys.executable, "-P", "-m", "headrace.cli")
SEEN = [0.01, -0.02, 0.03, -0.04]
EPISODE_STEPS = 200
PERIOD_SECONDS = 0.02
REACHER = """
env:
  id: remote
  listen: {listen}
  observation_space: {{type: box, shape: [10]}}
  action_space: {{type: box, low: -1, high: 1, shape: [2]}}
algorithm: sac
checkpoint: {{every_seconds: 20}}
"""
SAC_UNROLL = 16
REACHER_GOAL = -7.0
"""Random actions get about -43 in Reacher, and doing nothing about -11."""


def say(**values):
    print(json.dumps(values), flush=True)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def headrace(*arguments):
    """Runs a command, and lets it end in good order."""
    with started(*HEADRACE, *arguments, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait(30)


def train_cartpole(folder, address, *settings):
    flags = (f"--set={text}" for text in (f"env.listen={address}", *settings))
    return headrace("train", NODE / "cartpole.yaml", f"--out={folder}", *flags)


def milliseconds(seconds, *percentiles):
    values = np.percentile(seconds, percentiles) * 1000
    return {f"p{each:g}_ms": round(ms, 3) for each, ms in zip(percentiles, values, strict=True)}


def javascript(options, scratch):
    """Default PPO learns the CartPole of examples/node, and `serve` then plays it."""
    if not (NODE / "node_modules").exists():
        subprocess.run(["npm", "install", "--silent"], cwd=NODE, check=True)
    script = NODE / "cartpole.js"
    solved = []
    for seed in range(1, options.seeds + 1):
        folder, address = scratch / str(seed), free_address()
        with train_cartpole(folder, address, f"seed={seed}") as run:
            subprocess.run(["node", script, address], check=True, stdout=subprocess.DEVNULL)
            run.wait(30)
        summary = json.loads((folder / "summary.json").read_text())
        with headrace("serve", folder, f"--listen={address}"):
            returns = json.loads(subprocess.check_output(["node", script, address, "32"]))
        solved.append("target return" in summary["reason"])
        say(
            seed=seed,
            lines=len(script.read_text().splitlines()),
            solved=solved[-1],
            **{name: round(summary[name], 1) for name in ("steps", "seconds", "mean_return")},
            served_return=np.mean(returns),
        )
    return all(solved)


def control_reacher(address, name, seed, seconds, evaluations):
    """Runs Reacher against the clock, whose own time step is 20 ms. It ends with evaluations."""
    import gymnasium

    env = gymnasium.make("Reacher-v5")
    env.reset(seed=seed)
    result = {"name": name, "latencies": [], "times": [], "returns": [], "evaluations": []}
    gc.freeze()
    with PolicyClient(address, name=name, timeout=120) as client:
        client.begin(env.reset()[0], evaluation=True)  # this waits for the actor
        tick = time.monotonic()
        end = tick + seconds

        def on_the_tick(call, *arguments, **options):
            nonlocal tick
            tick = max(tick + PERIOD_SECONDS, time.monotonic())
            time.sleep(max(0, tick - time.monotonic()))
            asked = time.monotonic()
            action = call(*arguments, **options)
            result["latencies"].append(time.monotonic() - asked)
            result["times"].append(asked)
            return action

        while len(result["evaluations"]) < evaluations:
            is_evaluation = time.monotonic() > end
            action = on_the_tick(client.begin, env.reset()[0], evaluation=is_evaluation)
            total, is_over = 0.0, False
            while not is_over:
                observation, reward, _, is_over, _ = env.step(action)
                total += float(reward)
                if not is_over:
                    action = on_the_tick(client.step, observation, reward)
            client.end(observation, reward, truncated=True)
            result["evaluations" if is_evaluation else "returns"].append(total)
    return result | {"trajectories": len(result["returns"]) * 50 // SAC_UNROLL}


def realtime(options, scratch):
    """SAC learns Reacher at 50 Hz, while its learner is killed and its replay server restarts."""
    seconds = options.seconds or 300
    address, replay, folder = free_address(), free_address(), scratch / "run"
    (config := scratch / "reacher.yaml").write_text(REACHER.format(listen=address))
    commands = {
        "replay": ("replay", config, f"--listen={replay}", f"--snapshot-dir={scratch / 'buffer'}"),
        "learner": (
            "learner",
            config,
            f"--replay={replay}",
            f"--out={folder}",
            "--resume-or-start",
        ),
        "actor": ("actor", f"--replay={replay}"),
    }
    with contextlib.ExitStack() as stack:
        roles = {name: stack.enter_context(headrace(*each)) for name, each in commands.items()}
        with PolicyClient(address, timeout=120) as client:
            client.begin(np.zeros(10), evaluation=True)
        spawning = multiprocessing.get_context("spawn")
        pool = stack.enter_context(spawning.Pool(options.simulators))
        jobs = [(address, f"arm-{n}", n, seconds, 10) for n in range(options.simulators)]
        playing = pool.starmap_async(control_reacher, jobs, chunksize=1)
        began = time.monotonic()
        faults = {}
        for share, name, how in ((0.3, "learner", "kill"), (0.6, "replay", "terminate")):
            time.sleep(max(0, began + share * seconds - time.monotonic()))
            faults[name] = time.monotonic()
            getattr(roles[name], how)()
            roles[name].wait(30)
            time.sleep(seconds / 30)
            roles[name] = stack.enter_context(headrace(*commands[name]))
        results = playing.get(seconds + 60)
        actor_mb = peak_rss_mb(roles["actor"])
        all_lived = all(process.poll() is None for process in roles.values())
        roles["actor"].terminate()  # which counts what it still holds as unsent
        roles["actor"].wait(30)
        with Client(replay) as client:
            table = client.stats()["default"]
    latencies, times = (np.concatenate([r[key] for r in results]) for key in ("latencies", "times"))
    phases = {
        f"{name} away": (at <= times) & (times < at + seconds / 10) for name, at in faults.items()
    }
    for phase, chosen in (phases | {"whole run": times > 0}).items():
        in_time = float(np.mean(latencies[chosen] <= PERIOD_SECONDS))
        figures = milliseconds(latencies[chosen], 50, 99, 99.9, 100)
        say(phase=phase, answers=int(chosen.sum()), within_20_ms=round(in_time, 5), **figures)
    settled = table.delivered + table.queued + table.out_with_readers + sum(table.dropped.values())
    recorded = {each["name"]: each["trajectories"] for each in results}
    counted = {name: own.accepted for name, own in table.producers.items()}
    is_balanced = table.accepted == settled and counted == recorded
    say(ledger_in_balance=is_balanced, recorded=recorded, counted=counted, dropped=table.dropped)
    score = np.mean([each["evaluations"] for each in results])
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    say(
        first_return=round(np.mean([each["returns"][:5] for each in results]), 2),
        greedy_return=round(score, 2),
        steps_trained=last["steps"],
        actor_peak_mb=round(actor_mb),
    )
    return all_lived and is_balanced and in_time >= 0.999 and score >= REACHER_GOAL


def echo(*_):
    """Serves the two bare echoes: a call for each message, and one stream for all."""
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    handlers = {
        "Call": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Stream": grpc.stream_stream_rpc_method_handler(lambda requests, _: iter(requests)),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", handlers)])
    print(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", flush=True)
    server.start()
    server.wait_for_termination()


def round_trips(stack, method, begin, step):
    """Returns two functions that each send a request on one stream, and wait for its answer."""
    outbox = queue.SimpleQueue()
    answers = method(iter(outbox.get, None))
    stack.callback(outbox.put, None)
    return [lambda each=each: (outbox.put(each), next(answers)) for each in (begin, step)]


def latency(options, scratch):
    """The round trip of one simulator, beside bare echoes. They take turns, an episode each."""
    training, serving = free_address(), free_address()
    begin = pb.PlayRequest(begin={"observation": {"numbers": SEEN}})
    step = pb.PlayRequest(step={"observation": {"numbers": SEEN}, "reward": 1})
    payload = step.SerializeToString()
    with contextlib.ExitStack() as stack:
        with train_cartpole(scratch / "served", training, "steps=1") as run:
            with PolicyClient(training) as client, contextlib.suppress(RunFinishedError):
                client.begin(SEEN)
                while True:
                    client.step(SEEN, 1)
            run.wait(30)
        stack.enter_context(train_cartpole(scratch / "run", training, "target_return=null"))
        stack.enter_context(headrace("serve", scratch / "served", f"--listen={serving}"))
        peer = stack.enter_context(
            started(sys.executable, __file__, "echo", stdout=subprocess.PIPE)
        )
        channel = stack.enter_context(grpc.insecure_channel(peer.stdout.readline().strip()))
        call = channel.unary_unary("/Echo/Call")
        paths = {
            "echo, a call each": [lambda: call(payload)] * 2,
            "echo, one stream": round_trips(
                stack, channel.stream_stream("/Echo/Stream"), payload, payload
            ),
        }
        for server, address in (("training", training), ("serve", serving)):
            client = stack.enter_context(PolicyClient(address))
            client.begin(SEEN)
            stub = PolicyStub(stack.enter_context(grpc.insecure_channel(address)))
            paths[f"{server}, stubs"] = round_trips(stack, stub.Play, begin, step)
            paths[f"{server}, PolicyClient"] = [
                lambda client=client: client.begin(SEEN),
                lambda client=client: client.step(SEEN, 1),
            ]
        times = {name: [] for name in paths}
        end = time.monotonic() + (options.seconds or 60)
        while time.monotonic() < end:
            for name, (start, go_on) in paths.items():
                start()
                for _ in range(EPISODE_STEPS):
                    asked = time.perf_counter()
                    go_on()
                    times[name].append(time.perf_counter() - asked)
    medians = {name: np.median(own) for name, own in times.items()}
    for name, own in times.items():
        say(
            path=name,
            calls=len(own),
            **milliseconds(own, 50, 99),
            times_call_echo=round(medians[name] / medians["echo, a call each"], 2),
            times_stream_echo=round(medians[name] / medians["echo, one stream"], 2),
        )
    return max(medians.values()) <= 3 * medians["echo, a call each"]


async def crowd(address, count, seconds, launcher):
    """Runs simulators that each have a connection, and call again as soon as they are answered."""
    latencies = []
    steps = [0] * count

    async def simulate(number):
        async with AsyncPolicyClient(address, name=f"sim-{number}", timeout=120) as client:
            while True:
                await client.begin(SEEN)
                for _ in range(EPISODE_STEPS - 1):
                    asked = time.perf_counter()
                    await client.step(SEEN, 1)
                    latencies.append(time.perf_counter() - asked)
                    steps[number] += 1
                await client.end(SEEN, 1, truncated=True)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(simulate(number)) for number in range(count)]
        while min(steps) < 5:
            await asyncio.sleep(0.2)
        actor = next(child for child in launcher.children() if "actor" in child.cmdline()[:6])
        latencies.clear()
        steps[:] = [0] * count
        before = [sum(each.cpu_times()[:2]) for each in (actor, psutil.Process())]
        began = time.monotonic()
        await asyncio.sleep(seconds)
        took = time.monotonic() - began
        after = [sum(each.cpu_times()[:2]) for each in (actor, psutil.Process())]
        used, own = np.subtract(after, before)
        result = {
            "simulators": count,
            "steps_per_second": round(len(latencies) / took),
            **milliseconds(latencies, 50, 99),
            "slowest_simulators_share": round(min(steps) / np.mean(steps), 2),
            "actor_cores": round(used / took, 2),
            "simulators_cores": round(own / took, 2),
            "actor_cpu_us_per_step": round(1e6 * used / len(latencies)),
            "actor_mb": round(rss_mb(actor)),
            "actor_peak_mb": round(peak_rss_mb(actor)),
        }
        for task in tasks:
            task.cancel()
    return result


def scale(options, scratch):
    """One actor answers 100 simulators, and then 1,000, while PPO trains on them."""
    raise_file_limit()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:  # gRPC needs a single loop
        for count in (100, 1000):
            address = free_address()
            settings = (f"actor.envs={count}", "target_return=null", "steps=1e9")
            with train_cartpole(scratch / str(count), address, *settings) as launcher:
                result = runner.run(crowd(address, count, options.seconds or 45, launcher))
            summary = json.loads((scratch / str(count) / "summary.json").read_text())
            say(**result, steps_trained=summary["steps"])
    return True


def main():
    benchmarks = {each.__name__: each for each in (javascript, realtime, latency, scale, echo)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--seconds", type=float, help="how long to measure")
    parser.add_argument("--seeds", type=int, default=3, help="for javascript")
    parser.add_argument("--simulators", type=int, default=4, help="for realtime")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        sys.exit(not benchmarks[options.benchmark](options, Path(scratch)))


if __name__ == "__main__":
    main()
