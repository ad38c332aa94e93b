"""Runs a real cluster for a test: etcd, coordinators and workers.

with Cluster(shoal, tmp_path) as cluster:
    cluster.start(workers=3)  # With one coordinator, and a replica of "tiny" on each worker.
    cluster.coordinator.complete(prompt="a", max_tokens=1)
    cluster.workers[0].kill()
    cluster.wait_for_status(lambda status: len(status["workers"]) == 2)
"""

import json
import signal
import subprocess
from contextlib import ExitStack

import grpc

from tests.cluster.claims import free_ports
from tests.cluster.etcd import Etcd
from tests.cluster.harness import TIMEOUT_S, TINY, Daemon, wait_until
from tests.cluster.network import LOCALHOST

KEY_PREFIX = "/shoal/default/"
PRINTED_LOG_BYTES = 12000

admin_pb, admin_services = grpc.protos_and_services("shoal/v1/admin.proto")


class Member(Daemon):
    """A coordinator or a worker, which keeps its id and its ports from one start to the next.

    `log` is the latest start's. `flags` and `env` may be changed before a start."""

    def __init__(self, shoal, member_id, command, flags, host, ports, env):
        super().__init__(shoal)
        self.id, self.flags, self.host, self.env = member_id, list(flags), host, env
        self.address, self.http_address = (f"{host.address}:{port}" for port in ports)
        self.command = [*host.prefix, *command, "--id", member_id, "--grpc", self.address]
        if command[0] == shoal:
            self.command += ["--http", self.http_address]
        self.process = None
        self.earlier_logs = ""

    @property
    def running(self):
        """Started, and not since ended by the test."""
        return self.process is not None and self.process.returncode is None

    def start(self, wait=True):
        assert not self.running
        if self.process:
            self.earlier_logs += f"{self.log}--- restarted\n"
        self.launch([*self.command, *self.flags], self.env)
        self.attach(self.address, self.http_address)
        return self.wait_ready() if wait else self

    def connect(self, options=()):
        """Never inherits the backoff of a connection from before a restart."""
        return super().connect([("grpc.use_local_subchannel_pool", 1), *options])

    def ask(self, method, **fields):
        """Calls a method of shoal.v1.Admin, such as "Status"."""
        call = getattr(admin_services.AdminStub(self.channel), method)
        return call(getattr(admin_pb, f"{method}Request")(**fields), timeout=TIMEOUT_S)

    def wait_ready(self):
        self.wait_for_log(r"^ready grpc=")
        return self

    def kill(self):
        """As kill -9."""
        self.process.kill()
        assert self.wait_for_exit() == -signal.SIGKILL, f"{self.id} had already ended"

    def stop(self):
        """Freezes it: its connections stay open, and silent."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def terminate(self, wait=True):
        """Sends SIGTERM. Without `wait`, follow it with expect_clean_exit()."""
        self.process.send_signal(signal.SIGTERM)
        if wait:
            self.expect_clean_exit()

    def expect_clean_exit(self):
        status = self.wait_for_exit()
        assert status == 0, f"{self.id} exited with status {status}"

    def restart(self):
        self.terminate()
        return self.start()


class Cluster:
    """Leaving the `with` block demands a clean exit of each member that the test has not ended with
    kill(), terminate() or wait_for_exit(), so that a crash or a sanitizer's report fails the test.
    It then prints every log, which pytest shows on a failure.

    `etcd` is an Etcd that has not been started; the default has one member. `flags` go to every
    daemon. Each member's host is one of network.py's, or by default this one."""

    def __init__(self, shoal, folder, etcd=None, flags=()):
        self.shoal = shoal
        self.etcd = etcd or Etcd(folder / "etcd")
        self.flags = list(flags)
        self.coordinators = []
        self.workers = []
        self.key_file = folder / "cluster.key"
        self.key_file.write_text("a key that only tests use, long enough\n")
        self.key_file.chmod(0o600)

    def __enter__(self):
        self.etcd.__enter__()
        return self

    def __exit__(self, failure, *_):
        with ExitStack() as stack:
            stack.callback(self.etcd.__exit__)
            for member in self.members:
                stack.callback(self._dispose_of, member)
            if failure is None:
                self._shut_down()

    def _shut_down(self):
        for member in self.members:
            for channel in member.channels:
                channel.close()
        for group in (self.coordinators, self.workers):
            running = [member for member in group if member.running]
            for member in running:
                assert member.process.poll() is None, f"{member.id} ended by itself"
                member.resume()
                member.terminate(wait=False)
            for member in running:
                member.expect_clean_exit()

    @staticmethod
    def _dispose_of(member):
        for channel in member.channels:
            channel.close()
        if member.process:
            member.process.kill()
            member.wait_for_exit()
            print(f"=== {member.id}\n{(member.earlier_logs + member.log)[-PRINTED_LOG_BYTES:]}")

    @property
    def members(self):
        return self.coordinators + self.workers

    @property
    def coordinator(self):
        """The first that runs."""
        return next(member for member in self.coordinators if member.running)

    def member(self, member_id):
        return next(member for member in self.members if member.id == member_id)

    def _add(self, group, program, member_id, flags, host, env, wait, prefix=()):
        command = [*program, "--etcd", self.etcd.endpoints]
        if host != LOCALHOST:
            command += ["--host", host.name, "--cluster-key-file", self.key_file]
        flags = [*self.flags, *flags]
        group.append(Member(self.shoal, member_id, command, flags, host, free_ports(2), env))
        group[-1].command[:0] = prefix
        return group[-1].start(wait)

    def add_coordinator(self, *flags, id=None, host=LOCALHOST, env=None, wait=True):
        """Ids are coordinator-0 and on. With `wait`, it returns after the ready line."""
        member_id = id or f"coordinator-{len(self.coordinators)}"
        program = [self.shoal, "coordinator"]
        return self._add(self.coordinators, program, member_id, flags, host, env, wait)

    def add_worker(
        self, *flags, id=None, host=LOCALHOST, env=None, wait=True, program=None, prefix=()
    ):
        """Ids are worker-0 and on. `program` takes the place of `shoal worker`, and `prefix`
        starts the command line."""
        member_id = id or f"worker-{len(self.workers)}"
        program = [program] if program else [self.shoal, "worker"]
        return self._add(self.workers, program, member_id, flags, host, env, wait, prefix)

    def start(self, workers=1, coordinators=1, model=TINY, worker_flags=(), coordinator_flags=()):
        """Adds members and, unless it is None, the model, named "tiny", on every worker."""
        added = [self.add_worker(*worker_flags, wait=False) for _ in range(workers)]
        added += [self.add_coordinator(*coordinator_flags, wait=False) for _ in range(coordinators)]
        for member in added:
            member.wait_ready()
        if model:
            self.add_model(model)
        return self

    def add_model(self, model=TINY, *flags, name="tiny", replicas=None):
        """Waits for that many replicas; by default, for one on every running worker."""
        self.admin("model", "add", model, "--name", name, *flags)
        self.wait_for_replicas(replicas or sum(worker.running for worker in self.workers), name)

    def wait_for_replicas(self, count, name="tiny", coordinators=None):
        """Until every running coordinator can route to exactly that many."""

        def settled(coordinator):
            ready = {model.name: model.ready_replicas for model in coordinator.ask("Status").models}
            return ready.get(name) == count

        members = [member for member in coordinators or self.coordinators if member.running]
        wait_until(lambda: all(map(settled, members)))

    def run(self, *arguments, server=None):
        """Runs a client or admin command against a coordinator, whatever its exit status."""
        command = [
            self.shoal,
            *map(str, arguments),
            "--server",
            (server or self.coordinator).address,
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)

    def admin(self, *arguments, server=None):
        """What the command prints. It must succeed."""
        result = self.run(*arguments, server=server)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def admin_json(self, *arguments, server=None):
        return json.loads(self.admin(*arguments, "--json", server=server))

    def status(self, server=None):
        return self.admin_json("status", server=server)

    def wait_for_status(self, condition, server=None):
        """Returns the first status for which the condition holds."""
        last = None

        def holds():
            nonlocal last
            last = self.status(server)
            return condition(last)

        try:
            wait_until(holds)
        except AssertionError:
            print(f"=== the last status\n{json.dumps(last, indent=1)}")
            raise
        return last

    def records(self, prefix=""):
        """What etcd holds under the cluster's prefix and this one, decoded, by relative key."""
        entries = self.etcd.get_prefix(KEY_PREFIX + prefix)
        return {key.removeprefix(KEY_PREFIX): json.loads(text) for key, text in entries.items()}

    def leader(self):
        """The elected coordinator, once a running one is."""

        def elected():
            record = self.records("leader").get("leader")
            return record and (member := self.member(record["id"])).running and member

        return wait_until(elected)
