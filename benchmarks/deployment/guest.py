"""A Debian guest with Docker and containerd, under QEMU's emulation.

Its one link is to a network namespace that reaches nothing else. Needs root, debootstrap,
qemu-system-x86_64, mke2fs and ssh.
"""

import contextlib
import shlex
import shutil
import subprocess

from checks import fresh_folder, output
from hosts import wait_until

HOST, GUEST = "198.51.100.1", "198.51.100.2"
_PACKAGES = (
    *("linux-image-cloud-amd64", "systemd-sysv", "udev", "dbus", "kmod", "iproute2", "procps"),
    *("openssh-server", "docker.io", "docker-cli", "docker-compose", "containernetworking-plugins"),
)
_NETWORK = f"[Match]\nName=en*\n[Network]\nAddress={GUEST}/24\nGateway={HOST}\n"


def make_root(work, mirror):
    root = work / "guest-root"
    if not (root / "vmlinuz").exists():
        packages = f"--include={','.join(_PACKAGES)}"
        words = ("--variant=minbase", packages, "trixie", fresh_folder(root))
        output("debootstrap", *words, *filter(None, [mirror]))
    if not (key := work / "guest-key").exists():
        output("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)
    shutil.rmtree(root / "var/cache/apt/archives", ignore_errors=True)
    (root / "root/.ssh").mkdir(0o700, exist_ok=True)
    shutil.copy(key.with_suffix(".pub"), root / "root/.ssh/authorized_keys")
    (root / "etc/systemd/network/host.network").write_text(_NETWORK)
    (root / "etc/hostname").write_text("guest\n")
    (root / "etc/hosts").write_text(f"127.0.0.1 localhost\n{GUEST} guest\n")
    (root / "etc/resolv.conf").write_text(f"nameserver {HOST}\n")
    output("chroot", root, "systemctl", "enable", "systemd-networkd")
    output("chroot", root, "systemctl", "disable", "docker.service", "containerd.service")
    return root


class Guest:
    def __init__(self, host, work, folder):
        self.host = host
        options = {
            "IdentityFile": work / "guest-key",
            "UserKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "no",
            "LogLevel": "error",
            "BatchMode": "yes",
            "ConnectTimeout": 30,
            "ControlMaster": "auto",
            "ControlPersist": "yes",
            "ControlPath": folder / "ssh",
        }
        flags = (f"-o{name}={value}" for name, value in options.items())
        self._ssh = ("ssh", "-F", "none", *flags, f"root@{GUEST}")

    def run(self, *words, timeout=1800, **options):
        return self.host.run(*self._ssh, shlex.join(map(str, words)), timeout=timeout, **options)

    def shell(self, script, **options):
        result = self.run("sh", "-ec", script, **options)
        if result.returncode:
            raise SystemExit(f"FAIL  in the guest: {script}\n{result.stdout}{result.stderr}")
        return result.stdout.strip()

    def write(self, path, text):
        self.shell(f"mkdir -p $(dirname {path}); cat >{path}", input=text)

    def put(self, folder, path):
        with subprocess.Popen(["tar", "-cC", folder, "."], stdout=subprocess.PIPE) as tar:
            self.shell(f"rm -rf {path}; mkdir -p {path}; tar -xC {path}", stdin=tar.stdout)

    def forward(self, port):
        """Brings a port of the guest's loopback to that of its host."""
        self.host.run(*self._ssh[:-1], "-Oforward", f"-L{port}:127.0.0.1:{port}", self._ssh[-1])

    def load_images(self, archives, command):
        """`archives` are those that it was booted with. Each is a disk: ssh would be slow."""
        for archive in archives:
            stamp = f"/root/{archive.stem}.loaded"
            device = f"/dev/disk/by-id/virtio-{archive.stem[:20]}"
            self.shell(f"test -e {stamp} || {{ {command} <{device}; touch {stamp}; sync; }}")


@contextlib.contextmanager
def booted(host, work, folder, archives):
    """Its disk is kept for the next time, since images take minutes to load."""
    root = work / "guest-root"
    if not (disk := work / f"guest-{host.name}.ext4").exists():
        output("mke2fs", "-q", "-t", "ext4", "-d", root, disk.with_suffix(".new"), "24G")
        disk.with_suffix(".new").rename(disk)
    for words in (
        ("tuntap", "add", "tap0", "mode", "tap"),
        ("address", "add", f"{HOST}/24", "dev", "tap0"),
        ("link", "set", "tap0", "up"),
    ):
        output(*host.command("ip", *words))
    drives = ["-drive", f"file={disk},format=raw,if=none,id=root,cache=unsafe"]
    drives += ["-device", "virtio-blk-pci,drive=root,serial=root"]
    for number, archive in enumerate(archives):
        drives += ["-drive", f"file={archive},format=raw,if=none,id=image{number},readonly=on"]
        drives += ["-device", f"virtio-blk-pci,drive=image{number},serial={archive.stem[:20]}"]
    machine = host.start(
        *("qemu-system-x86_64", "-accel", "tcg,tb-size=1024", "-cpu", "Westmere", "-smp", 2),
        *("-m", "7G", "-nodefaults", "-display", "none", "-no-reboot", *drives),
        *("-serial", f"file:{folder / 'console.log'}", "-device", "virtio-rng-pci"),
        *("-nic", "tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci"),
        *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img", "-append"),
        "root=/dev/disk/by-id/virtio-root rw console=ttyS0 quiet mitigations=off norandmaps",
    )
    guest = Guest(host, work, folder)
    wait_until(lambda: not guest.run("true").returncode, "the guest to boot", 900, pause=3)
    try:
        yield guest
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            guest.run("sync", timeout=120)
        machine.kill()
