"""Trains across two network namespaces, joined by a veth pair, with MPI held to TCP.

It needs root and iproute2, and removes what it makes. The namespaces have no other link, so
nothing can leave the machine. Run it with ``make test-namespaces``.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mpikit

SPACES = {f"meshcast-{os.getpid()}-{end}": f"10.213.0.{end}" for end in (1, 2)}
SCRIPT = """
    mc.manual_seed(0)
    x = dist.shard_tensor(mc.randn((64, 256)), ProcessMesh([0, 1]), [Shard(0)])
    w = (mc.randn((256, 1024)) / 16).detach()
    w.requires_grad = True
    losses = []
    for _ in range(10):
        loss = (F.gelu(x @ w) ** 2).mean()
        loss.backward()
        with mc.no_grad():
            w -= 10 * w.grad
        w.grad = None
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    say(os.readlink("/proc/self/ns/net"), losses)
"""


def ip(*words):
    done = subprocess.run(["ip", *words], check=True, timeout=10, stdout=subprocess.PIPE)
    return done.stdout


def wire(space):
    [link] = json.loads(ip("-n", space, "-json", "-statistics", "link", "show", "wire"))
    return link


@contextlib.contextmanager
def namespaces():
    first, second = SPACES
    with contextlib.ExitStack() as undo:
        for space in SPACES:
            ip("netns", "add", space)
            undo.callback(ip, "netns", "delete", space)
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        for space, address in SPACES.items():
            ip("-n", space, "address", "add", f"{address}/24", "dev", "wire")
            for link in "lo", "wire":
                ip("-n", space, "link", "set", link, "up")
        # The kernel takes up to a second to mark a link as running, and until then UCX ignores it.
        deadline = time.monotonic() + 10
        while any(wire(space)["operstate"] != "UP" for space in SPACES):
            assert time.monotonic() < deadline, "the link between the namespaces did not come up"
            time.sleep(0.05)
        yield


def write_remote_shell(folder):
    """Returns a stand-in for ssh, which enters the namespace that has the host's address."""
    choices = "".join(f"{address}) space={space};; " for space, address in SPACES.items())
    path = Path(folder, "enter")
    path.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'case "$1" in {choices}*) exit 1;; esac\nshift\nexec ip netns exec "$space" sh -c "$*"\n'
    )
    path.chmod(0o755)
    return path


def main():
    first, second = SPACES
    with tempfile.TemporaryDirectory() as folder, namespaces():
        script = mpikit.write_script(folder, SCRIPT)
        [alone] = mpikit.launch([sys.executable, script], 0).succeeded()
        command = ["ip", "netns", "exec", first, *mpikit.launcher(2), "-iface", "wire"]
        command += ["-launcher", "ssh", "-launcher-exec", write_remote_shell(folder)]
        command += ["-hosts", ",".join(SPACES.values()), sys.executable, script]
        tcp = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "FI_PROVIDER": "tcp"}
        lines = mpikit.launch(command, 0, timeout=60, **tcp).succeeded()
        received = wire(second)["stats64"]["rx"]["bytes"]
    places, losses = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert len(set(places)) == 2, places
    assert set(losses) == {alone.split(" ", 1)[1]}, (alone, lines)
    assert received > 10 << 20, f"only {received} bytes crossed the link"
    print(f"Two namespaces gave the losses of one process; one received {received >> 20} MiB.")


if __name__ == "__main__":
    main()
