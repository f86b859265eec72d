"""A Debian guest with Docker and containerd, under QEMU's emulation.

Its one link is to a network namespace that reaches nothing else. Needs root, debootstrap,
qemu-system-x86_64, mke2fs and ssh.
"""

import contextlib
import hashlib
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
_UNPACK = """
root=$1/guest-root namespace=$3
mount --rbind /dev "$root/dev"; mount -t proc proc "$root/proc"; mount -t tmpfs tmpfs "$root/run"
mount --bind "$1/archives" "$root/mnt"; mount --bind "$2" "$root/srv"
shift 3
printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' >"$root/run/unpack.toml"
chroot "$root" containerd --config /run/unpack.toml --root /srv &
until [ -S "$root/run/containerd/containerd.sock" ]; do kill -0 $!; sleep 1; done
for name; do chroot "$root" ctr --namespace "$namespace" images import "/mnt/$name"; done
kill $!; wait
"""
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


def image_disk(work, archives, namespace):
    """containerd's folder, with the images unpacked out here. The guest would need 20 minutes."""
    digest = hashlib.sha256(" ".join(path.name for path in archives).encode()).hexdigest()[:12]
    if not (disk := work / f"images-{namespace}-{digest}.ext4").exists():
        for old in work.glob(f"images-{namespace}-*"):
            old.unlink()
        folder = fresh_folder(work / f"unpacked-{namespace}")
        names = [archive.name for archive in archives]
        apart = ("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "sh", "-ec")
        output(*apart, _UNPACK, "-", work, folder, namespace, *names)
        make_disk(folder, disk)
        shutil.rmtree(folder)
    return disk


def make_disk(folder, disk):
    output("mke2fs", "-q", "-F", "-t", "ext4", "-d", folder, new := disk.with_suffix(".new"), "12G")
    new.rename(disk)


@contextlib.contextmanager
def booted(host, work, folder, images):
    """`images` is from `image_disk`. Nothing that the guest writes is kept."""
    root = work / "guest-root"
    if not (disk := work / "guest.ext4").exists():
        make_disk(root, disk)
    for words in (
        ("tuntap", "add", "tap0", "mode", "tap"),
        ("address", "add", f"{HOST}/24", "dev", "tap0"),
        ("link", "set", "tap0", "up"),
    ):
        output(*host.command("ip", *words))
    drives = []
    for name, path in (("root", disk), ("images", images)):
        drives += ["-drive", f"file={path},format=raw,if=none,id={name},snapshot=on"]
        drives += ["-device", f"virtio-blk-pci,drive={name},serial={name}"]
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
        guest.shell(
            "mkdir -p /var/lib/containerd; mount /dev/disk/by-id/*-images /var/lib/containerd"
        )
        yield guest
    finally:
        machine.kill()
