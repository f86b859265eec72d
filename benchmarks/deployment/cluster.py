"""A cluster whose control plane and DNS run in a network namespace, with a guest as its node."""

import json
import secrets
import shutil

from checks import fresh_folder, output
from guest import GUEST, HOST
from hosts import wait_until

_PODS = "203.0.113.0/24"
_CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/headrace-pause:dev"
cni.bin_dir = "/usr/lib/cni"
"""
_BRIDGE = {
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": _PODS},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "clusterDNS": [HOST],
    "clusterDomain": "cluster.local",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "runtimeRequestTimeout": "10m",
    "makeIPTablesUtilChains": False,
}


def start_logged(host, folder, *words, **options):
    with (folder / f"{words[0]}.log").open("w") as log:
        return host.start(*words, stdout=log, stderr=log, cwd=folder, **options)


def start_control_plane(host, folder, address):
    """Returns a function that runs kubectl. The settings for that are in folder/kubeconfig."""
    key, token = folder / "accounts.key", secrets.token_hex()
    output("openssl", "genrsa", "-out", key)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = f"--kubeconfig={folder / 'kubeconfig'}"
    # The API server refuses to list a loopback address as the endpoint of its own Service.
    loopback = (f"--bind-address={address}", "--endpoint-reconciler-type=none")
    start_logged(host, folder, "etcd", f"--data-dir={folder / 'etcd'}")
    start_logged(
        *(host, folder, "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
        "--watch-cache=false",  # it needs a newer etcd than some distributions have
        f"--advertise-address={address}",
        *(loopback if address == "127.0.0.1" else ()),
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--kubelet-preferred-address-types=InternalIP",
        "--service-cluster-ip-range=198.18.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    wait_until((folder / "apiserver.key").exists, "the API server's certificate")
    authority = (f"--certificate-authority={folder / 'apiserver.crt'}", "--embed-certs")
    for words in (
        ("set-cluster", "test", f"--server=https://{address}:6443", *authority),
        ("set-credentials", "admin", f"--token={token}"),
        ("set-context", "test", "--cluster=test", "--user=admin", "--namespace=headrace"),
        ("use-context", "test"),
    ):
        output("kubectl", config, "config", *words)

    def kubectl(*words, **options):
        return host.run("kubectl", config, f"--cache-dir={folder / 'cache'}", *words, **options)

    wait_until(lambda: not kubectl("get", "--raw=/readyz").returncode, "the API server", 300, 1)
    for program in ("kube-controller-manager", "kube-scheduler"):
        start_logged(host, folder, program, config, "--leader-elect=false", "--secure-port=0")
    return kubectl


def start_cluster(guest, folder):
    """It has no kube-proxy, since the chart's Services are headless, and enforces no policy."""
    host = guest.host
    guest.write("/etc/containerd/config.toml", _CONTAINERD)
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [_BRIDGE]}
    guest.write("/etc/cni/net.d/pods.conflist", json.dumps(network))
    guest.shell("systemctl start containerd")
    kubectl = start_control_plane(host, folder, HOST)
    output(*host.command("ip", "route", "add", _PODS, "via", GUEST))
    zone = f"kubernetes cluster.local {{\nkubeconfig {folder / 'kubeconfig'}\n}}"
    nothing_else = "template ANY ANY {\nrcode NXDOMAIN\n}"
    (folder / "Corefile").write_text(f"cluster.local {{\n{zone}\n}}\n. {{\n{nothing_else}\n}}\n")
    start_logged(host, folder, "coredns")
    node = fresh_folder(folder / "node")
    shutil.copy(shutil.which("kubelet"), node)
    shutil.copy(folder / "kubeconfig", node)
    (node / "kubelet.json").write_text(json.dumps(_KUBELET))
    guest.put(node, "/root/node")
    flags = f"--config=/root/node/kubelet.json --kubeconfig=/root/node/kubeconfig --node-ip={GUEST}"
    guest.shell(
        f"sysctl -q net.ipv4.ip_forward=1; systemd-run -u kubelet /root/node/kubelet {flags}"
    )
    wait_until(lambda: " Ready " in kubectl("get", "nodes").stdout, "the node", 900, pause=3)
    return kubectl


def add_volumes(guest, kubectl, count):
    """In place of a provisioner."""
    for number in range(count):
        guest.shell(f"install -d -o 10001 -g 10001 /volumes/{number}")
        spec = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["hostPath"] = {"path": f"/volumes/{number}"}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec}
        volume["metadata"] = {"name": f"volume-{number}"}
        kubectl("apply", "--filename=-", input=json.dumps(volume), check=True)
