"""A subscriber among hosts that come, go and are cut off. `test_partitions` starts this.

It must run in network and mount namespaces of its own, since it adds a bridge and replaces
resolv.conf. Each server is in a further network namespace, and dnsmasq names them.
"""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.hosts.engine_host import RESIDENT, STEP_SECONDS
from tests.server.helpers import Process
from vllm_kvevents import CacheMirror, Health, Subscriber
from vllm_kvevents._text import describe_notice
from vllm_kvevents.updates import Batch, Gap, StreamId, Trouble

NAME = "vllm.fleet.test"
TIMEOUT = 5.0
SLACK = 0.5  # for this program's own turns on a busy machine
LEAVES_WITHIN = 15


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Host:
    def __init__(self, number, stack):
        self.name = f"host{number}"
        self.address = f"10.9.0.{number + 10}"
        self.stream = StreamId(f"http://{self.address}:8000")
        self._first_hash = number * 1_000_000
        ip(f"netns add {self.name}")
        ip(f"link add {self.name} type veth peer name eth0 netns {self.name}")
        ip(f"link set {self.name} master bridge0 up")
        ip(f"-n {self.name} address add {self.address}/24 dev eth0")
        ip(f"-n {self.name} link set eth0 up")
        ip(f"-n {self.name} link set lo up")
        engine = [sys.executable, "-m", "tests.hosts.engine_host", str(self._first_hash)]
        self.process = stack.enter_context(Process(["ip", "netns", "exec", self.name, *engine]))

    def wait_until_started(self):
        self._started = float(self.process.expect("started ").split()[-1])

    def set_cut_off(self, is_cut_off):
        """Packets then vanish in both directions, and neither side gets a reset."""
        ip(f"link set {self.name} {'nomaster' if is_cut_off else 'master bridge0'}")

    def age_of(self, mirror, last_seq):
        """How long ago the engine moved on from what the mirror holds. It fails if it never did."""
        held = range(
            self._first_hash + max(0, last_seq + 1 - RESIDENT), self._first_hash + last_seq + 1
        )
        assert sum(mirror.blocks(self.stream).values()) == len(held)
        assert mirror.longest_prefix(held)[self.stream] == len(held)
        return time.monotonic() - (self._started + (last_seq + 1) * STEP_SECONDS)


class Dns:
    def __init__(self, folder, stack):
        self._hosts_file = folder / "hosts"
        self._hosts_file.touch()
        self._stack = stack
        (folder / "resolv.conf").write_text("nameserver 10.9.0.1\n")
        subprocess.run(["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"], check=True)
        self.start()

    def start(self):
        flags = "--no-daemon --no-resolv --no-hosts --conf-file=/dev/null --local=/test/"
        command = ["dnsmasq", *flags.split(), f"--addn-hosts={self._hosts_file}"]
        self.process = self._stack.enter_context(Process(command))
        self.process.expect(f"read {self._hosts_file}")

    def name(self, *hosts):
        self._hosts_file.write_text("".join(f"{host.address} {NAME}\n" for host in hosts))
        self.process.send_signal(signal.SIGHUP)


class Watcher:
    """Checks each exact stream against its engine after every update."""

    def __init__(self, subscriber, hosts):
        self.mirror = CacheMirror()
        self.notices = []
        self.checks = 0
        self.oldest_exact = 0.0
        self._subscriber = subscriber
        self._hosts = {host.stream: host for host in hosts}
        self._last_seq = {}

    def until(self, what, condition, seconds):
        started = time.monotonic()
        while not condition():
            assert time.monotonic() - started < seconds, f"not within {seconds} s: {what}"
            self._take()
        print(f"{time.monotonic() - started:5.1f} s: {what}", flush=True)

    def until_exact(self, what, hosts, seconds=LEAVES_WITHIN):
        wanted = {host.stream: Health.EXACT for host in hosts}
        self.until(what, lambda: self.healths() == wanted, seconds)

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._take()

    def healths(self):
        return {stream: self.mirror.health(stream) for stream in self.mirror.streams()}

    def _take(self):
        update = self._subscriber.receive(0.02)
        if update is not None:
            self.mirror.apply(update)
        if isinstance(update, Batch):
            self._last_seq[update.stream] = update.seq
        elif update is not None:
            self.notices.append(update)
            print("        ", describe_notice(update), flush=True)
        for stream, health in self.healths().items():
            if health is Health.EXACT:
                age = self._hosts[stream].age_of(self.mirror, self._last_seq[stream])
                assert age < TIMEOUT + SLACK, f"{stream} is exact and {age:.1f} s out of date"
                self.oldest_exact = max(self.oldest_exact, age)
                self.checks += 1


def run(watcher, dns, a, b, c):
    dns.name(a)
    watcher.until_exact("the first server is exact", [a])
    dns.name(a, b, c)
    watcher.until_exact("scale up", [a, b, c])

    b.set_cut_off(True)
    watcher.until("a partition shows", lambda: watcher.healths()[b.stream] is Health.STALE, 6)
    watcher.wait(30)  # long enough for TCP's keep-alive to give the connection up
    b.set_cut_off(False)
    watcher.until_exact("a long partition heals", [a, b, c])
    a.set_cut_off(True)
    watcher.wait(7)
    a.set_cut_off(False)
    watcher.until_exact("a short partition heals", [a, b, c])
    assert not any(isinstance(notice, Gap) for notice in watcher.notices)

    dns.process.terminate()
    watcher.wait(LEAVES_WITHIN)
    watcher.until_exact("the list outlives its DNS server", [a, b, c], seconds=0)
    troubles = [notice.reason for notice in watcher.notices if isinstance(notice, Trouble)]
    assert "Keeping the last list, of 3" in troubles[-1]
    dns.start()

    c.process.kill()
    dns.name(a, b)
    watcher.until_exact("scale down", [a, b])
    b.set_cut_off(True)
    dns.name(a)
    watcher.until_exact("a host that has vanished leaves", [a])
    a.process.kill()
    dns.name()
    watcher.until_exact("scale to zero", [])
    print(f"{watcher.checks:,} checks. An exact mirror was up to {watcher.oldest_exact:.2f} s old")


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace of its own"
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # for `ip netns`
    ip("link set lo up")
    ip("link add bridge0 up type bridge")
    ip("address add 10.9.0.1/24 dev bridge0")
    with contextlib.ExitStack() as stack:
        hosts = [Host(number, stack) for number in (1, 2, 3)]
        for host in hosts:
            host.wait_until_started()
        dns = Dns(folder, stack)
        subscriber = stack.enter_context(Subscriber(f"dns+http://{NAME}:8000", timeout=TIMEOUT))
        run(Watcher(subscriber, hosts), dns, *hosts)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
