"""Kills a run on a real S3 server, SeaweedFS, while it uploads a checkpoint, and resumes it."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys

from checks import check, output
from cluster import start_logged
from hosts import network, wait_until

_PORT = 8333
_URL = "s3://runs/killed"


def start_s3(host, address, folder):
    """With a bucket named `runs`. Returns the variables that a client needs."""
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    user = {"name": "trial", "credentials": [{"accessKey": key, "secretKey": secret}]}
    user["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    (folder / "objects").mkdir()
    flags = ("-dir=objects", f"-ip={address}", "-master.volumeSizeLimitMB=256", "-volume.max=64")
    start_logged(host, folder, "weed", "server", *flags, "-s3", "-s3.config=s3.json")
    variables = {"AWS_ENDPOINT_URL": f"http://{address}:{_PORT}", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    make = (sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('runs')")
    wait_until(lambda: not host.run(*make, env=os.environ | variables).returncode, "S3", 300, 2)
    return variables


def on_new_machine(folder, variables):
    """Variables for a process that has no copy of anything."""
    return (
        os.environ | variables | {"XDG_CACHE_HOME": str(folder / f"cache-{secrets.token_hex(4)}")}
    )


def headrace_on(host, folder, variables):
    command = host.command(sys.executable, "-m", "headrace.cli")
    return lambda *words: output(*command, *words, env=on_new_machine(folder, variables))


def try_storage(options, folder):
    with network() as lan:
        server, machine = lan.add("s3"), lan.add("machine")
        variables = start_s3(server, server.address, folder)
        headrace = headrace_on(machine, folder, variables)
        program = (sys.executable, "-m", "headrace.cli")

        def checkpoints():
            """How many files each has, as the server's own listing shows."""
            ask = "import s3fs; print(*s3fs.S3FileSystem().find('runs/killed/checkpoints'))"
            names = output(*server.command(sys.executable, "-c", ask), env=os.environ | variables)
            steps = [int(name.split("/")[-2]) for name in names.split()]
            return {each: steps.count(each) for each in sorted(set(steps))}

        wrong = on_new_machine(folder, variables | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        result = machine.run(*program, "train", "cartpole", f"--out={_URL}", env=wrong)
        holds = result.returncode == 2 and "AWS_SECRET_ACCESS_KEY" in result.stderr
        check(holds, "a wrong key is refused before anything starts", result.stderr)

        # A checkpoint of 1.6 MB takes this link three seconds.
        machine.shape("4mbit")
        flags = (
            "--env=CartPole-v1",
            "--set=network.hidden=256",
            "--set=checkpoint.every_seconds=8",
        )
        run = machine.start(
            *(*program, "train", *flags, f"--out={_URL}"),
            env=on_new_machine(folder, variables),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def is_caught_in_the_middle():
            processes = (run, *run.children(recursive=True))
            run.send_signal(signal.SIGSTOP)
            counts = list(checkpoints().values())
            is_caught = len(counts) > 1 and counts[-2] == 5 > counts[-1]
            for process in processes if is_caught else [run]:
                process.send_signal(signal.SIGKILL if is_caught else signal.SIGCONT)
            return is_caught

        wait_until(is_caught_in_the_middle, "a checkpoint to be half uploaded", 300, pause=1.3)
        machine.shape(None)
        *_, whole, cut = found = checkpoints()
        check(found[cut] < 5, f"SIGKILL leaves {found[cut]} of the 5 files of step {cut:,}", found)
        resume = ("train", "--resume", f"--out={_URL}", f"--steps={cut + 8192}")
        result = machine.run(*program, *resume, env=on_new_machine(folder, variables), timeout=600)
        resumed = re.search(r"Resuming from \S+/(\d+)", result.stderr)
        holds = not result.returncode and resumed and int(resumed[1]) == whole
        check(holds, f"a machine with no copy resumes from step {whole:,}", result.stderr)
        check(
            set(checkpoints().values()) == {5}, "and leaves only whole checkpoints", checkpoints()
        )
        status = json.loads(headrace("status", _URL, "--json"))
        played = json.loads(headrace("eval", _URL, "--json"))
        is_whole = status["finished"] and played["updates"] == status["updates"]
        check(is_whole and headrace("report", _URL), "status, eval and report read it from S3")
