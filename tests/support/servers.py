"""Real servers for tests, on free loopback ports. A test skips if its server is not installed.

To add one, write a context manager like `mailpit`, or like `gitea` if it will not run as root.
"""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.flavours import eventually

TOOLS = Path(__file__).parents[2] / ".tools" / "servers"
_PATIENCE = 150


@dataclass(frozen=True)
class Gitea:
    url: str
    token: str


@dataclass(frozen=True)
class Mailpit:
    url: str
    smtp_port: int


@contextlib.contextmanager
def gitea():
    program = find("gitea")
    with workspace(unprivileged=True) as home:
        (port,) = free_ports(1)
        url = f"http://127.0.0.1:{port}"
        home.write(
            "app.ini",
            f"[server]\nHTTP_ADDR=127.0.0.1\nHTTP_PORT={port}\nDISABLE_SSH=true\nOFFLINE_MODE=true\n"
            "[database]\nDB_TYPE=sqlite3\nSQLITE_JOURNAL_MODE=WAL\nSQLITE_TIMEOUT=30000\n"
            "[security]\nINSTALL_LOCK=true\n[cron.update_checker]\nENABLED=false\n",
        )
        command = [home.reachable(program), "-w", home.path, "-c", home.path / "app.ini"]
        user = [*command, "admin", "user"]
        home.run(*command, "migrate")
        home.run(
            *(*user, "create", "--username=dev", "--email=dev@example.com"),
            *("--random-password", "--must-change-password=false"),
        )
        scopes = "--scopes=write:user,write:repository,write:issue"
        token = home.run(*user, "generate-access-token", "--username=dev", scopes, "--raw")
        with home.serve(*command, "web", ready=lambda: answers(f"{url}/api/healthz")):
            yield Gitea(url, token.split()[-1])


@contextlib.contextmanager
def mailpit():
    program = find("mailpit")
    web, smtp = free_ports(2)
    url = f"http://127.0.0.1:{web}"
    with (
        workspace() as home,
        home.serve(
            *(program, "--listen", f"127.0.0.1:{web}", "--smtp", f"127.0.0.1:{smtp}"),
            *("--database", "mail.db", "--disable-version-check", "--smtp-disable-rdns"),
            ready=lambda: answers(f"{url}/readyz") and listens(smtp),
        ),
    ):
        yield Mailpit(url, smtp)


class Server:
    """A server that can be killed and started again, on the same port and with the same data."""

    def __init__(self, home, url, port, command, ready):
        self.home, self.url, self.port = home, url, port
        self._command, self._ready, self._running = command, ready, contextlib.ExitStack()

    def start(self):
        self.process = self._running.enter_context(
            self.home.serve(*self._command, ready=self._ready)
        )

    def kill(self):
        """SIGKILL it and its children, so that none can flush anything."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            children = self._children()
            for child in children:
                _signal(child, signal.SIGKILL)
            while any(map(_is_running, children)):
                time.sleep(0.01)
        self._running.close()

    @contextlib.contextmanager
    def stalled(self, only=None):
        """Stop its processes, or `only` some. Their sockets stay open, and nothing answers."""
        pids = only or [self.process.pid, *self._children()]
        try:
            for pid in pids:
                _signal(pid, signal.SIGSTOP)
            yield
        finally:
            if self.process.poll() is None:
                for pid in pids:
                    _signal(pid, signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _children(self):
        # PostgreSQL's each lead a process group of their own.
        found = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True)
        return [int(pid) for pid in found.stdout.split()]


@contextlib.contextmanager
def postgres(*settings):
    """Its superuser is `postgres`, with no password. Other roles need theirs."""
    initdb, program = find("initdb"), find("postgres")
    with workspace(unprivileged=True) as home:
        (port,) = free_ports(1)
        home.write("new.tar", _new_database(initdb))
        home.run("tar", "-xpf", "new.tar")
        rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        home.write("data/pg_hba.conf", rules)
        command = [home.reachable(program), "-D", "data", "-h", "127.0.0.1", "-p", str(port)]
        # Shared memory of the other kinds would outlive SIGKILL.
        own = ("unix_socket_directories=", "dynamic_shared_memory_type=mmap")
        command += [f"--{setting}" for setting in (*own, *settings)]
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        with Server(home, url, port, command, lambda: _accepts_queries(url)) as server:
            yield server
            server.process.send_signal(signal.SIGQUIT)  # Lets it free its System V segment.
            server.process.wait(_PATIENCE)


@functools.cache
def _new_database(initdb):
    """As an archive, which unpacks in a tenth of the time that making another takes."""
    with workspace(unprivileged=True) as home:
        home.run(home.reachable(initdb), "data", "-U", "postgres", "-E", "UTF8", "--no-sync")
        home.run("tar", "-cf", "new.tar", "data")
        return (home.path / "new.tar").read_bytes()


@contextlib.contextmanager
def pgbouncer(behind):
    """A transaction pooler that gives each transaction the next of its three backends."""
    program = find("pgbouncer")
    with workspace(unprivileged=True) as home:
        (port,) = free_ports(1)
        home.write("users.txt", '"postgres" ""\n')
        home.write(
            "pgbouncer.ini",
            f"[databases]\n* = host=127.0.0.1 port={behind.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\nmax_client_conn = 500\n",
        )
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        command = [home.reachable(program), "pgbouncer.ini"]
        with Server(home, url, port, command, lambda: _accepts_queries(url)) as server:
            yield server


@contextlib.contextmanager
def valkey(*options):
    """It syncs each write to disk, unless `options` say otherwise."""
    program = find("valkey-server")
    with workspace() as home:
        port, bus = free_ports(2)
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--cluster-port", str(bus)]
        command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", *options]
        url = f"redis://127.0.0.1:{port}"
        with Server(home, url, port, command, lambda: _has_loaded(port)) as server:
            server.bus_port = bus
            yield server


@contextlib.contextmanager
def valkey_cluster():
    """Two nodes. The first has slot 0 and the second all the rest, so clients must find it."""
    import redis

    with valkey("--cluster-enabled", "yes") as first, valkey("--cluster-enabled", "yes") as second:
        with redis.from_url(first.url) as one, redis.from_url(second.url) as other:
            one.execute_command("CLUSTER", "ADDSLOTS", 0)
            other.execute_command("CLUSTER", "ADDSLOTSRANGE", 1, 16383)
            one.execute_command("CLUSTER", "MEET", "127.0.0.1", second.port, second.bus_port)
            eventually(
                lambda: all(each.cluster("INFO")["cluster_state"] == "ok" for each in (one, other)),
                _PATIENCE,
            )
        yield first, second


def _accepts_queries(url):
    import psycopg

    try:
        with psycopg.connect(url) as connection:
            return connection.execute("SELECT true").fetchone()
    except psycopg.OperationalError:
        return False


def _has_loaded(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"PING\r\n")
        return probe.recv(64).startswith((b"+PONG", b"-NOAUTH"))
    return False


def _signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def find(name):
    found = shutil.which(name, path=TOOLS / "bin") or shutil.which(name)
    if found is None:
        pytest.skip(f"{name} is neither on PATH nor in .tools/servers/bin; .ci/run installs it")
    return Path(found)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def answers(url):
    try:
        # It is plain HTTP, and loading the certificates at each poll would starve the server.
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def workspace(unprivileged=False):
    """A temporary home for a server. Under root, an `unprivileged` one belongs to `nobody`."""
    account, parent = {}, os.environ.get("PYTEST_DEBUG_TEMPROOT")
    if unprivileged and os.name == "posix" and os.geteuid() == 0:
        import pwd

        nobody = pwd.getpwnam("nobody")
        account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        parent = tempfile.gettempdir() if _can_reach(account, tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="trueact-server-", dir=parent) as path:
        home = Workspace(Path(path), account)
        home.own(home.path)
        yield home


class Workspace:
    def __init__(self, path, account):
        self.path, self._account = path, account

    def own(self, path):
        if self._account:
            os.chown(path, self._account["user"], self._account["group"])

    def write(self, name, content):
        (self.path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        self.own(self.path / name)

    def reachable(self, program):
        """`program`, or a copy of it if it lies in a folder that is closed to this account."""
        if not self._account or _can_reach(self._account, program):
            return program
        copy = self.path / "programs" / "bin" / program.name
        if not copy.exists():
            if program.parent == TOOLS / "bin":  # Its libraries are found relative to it.
                shutil.copytree(TOOLS, copy.parents[1], symlinks=True, copy_function=_share)
            else:
                copy.parent.mkdir(parents=True, exist_ok=True)
                _share(program.resolve(), copy)
            for folder, _, _ in os.walk(copy.parents[1]):
                os.chmod(folder, 0o755)
        return copy

    def run(self, *command):
        """Run a set-up command to its end, and return its output."""
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_PATIENCE, **self._options(command)
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    @contextlib.contextmanager
    def serve(self, *command, ready):
        """Start a server, wait until `ready()`, and end it and its children afterwards."""
        log = self.path / "server.log"
        with log.open("ab") as output:
            server = subprocess.Popen(
                command, stdout=output, stderr=output, process_group=0, **self._options(command)
            )
        try:
            give_up = time.monotonic() + _PATIENCE
            while not ready():
                is_starting = server.poll() is None and time.monotonic() < give_up
                assert is_starting, f"{command[0]} did not start:\n{log.read_text()[-4000:]}"
                time.sleep(0.05)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def _options(self, command):
        # None of the developer's own settings reach the server.
        environment = {
            "HOME": str(self.path),
            "USER": "nobody" if self._account else os.environ.get("USER", ""),
            "PATH": os.pathsep.join([os.defpath, str(Path(command[0]).parent), os.environ["PATH"]]),
        }
        return {"cwd": self.path, "env": environment, "stdin": subprocess.DEVNULL, **self._account}


def _can_reach(account, path):
    return subprocess.run(["/bin/sh", "-c", 'test -x "$0"', path], **account).returncode == 0


def _share(source, target):
    """Hard-link a file where that leaves it readable by all, and copy it otherwise."""
    if os.stat(source).st_mode & 0o004:
        with contextlib.suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)
    return os.chmod(target, 0o755)
