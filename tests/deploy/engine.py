"""Runs the services of docker-compose.yml without Docker.

Each container is a host in a network namespace, with its own name, process ids, user and file system, in which only its
volumes can be written. The machine's Redis and Prometheus substitute for their images.
"""

import json
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import psutil
from deploy.image import PREFIX, SITE_PACKAGES
from support import ROOT, TIMEOUT_SECONDS, find_executable, wait_until

# Like the Redis image's script, when started as root this chowns the data and drops to the image's user.
REDIS_ENTRYPOINT_SCRIPT = """
case "$1" in -* | *.conf) set -- redis-server "$@" ;; esac
if [ "$1:$(id -u)" = redis-server:0 ]; then
    chown -R 999 /data
    set -- setpriv --reuid 999 --regid 1000 --clear-groups "$@"
fi
exec "$@"
"""
ENTRYPOINTS = {"prom/prometheus": ["prometheus"], "redis": ["sh", "-c", REDIS_ENTRYPOINT_SCRIPT, "entrypoint"]}
PYTHON_PREFIX = os.path.realpath(sys.base_prefix)
SYSTEM_PATHS = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/sys", PYTHON_PREFIX]


def read_services(project=ROOT, *overrides, **variables):
    """Return the services as `docker compose config` resolves them."""
    is_plugin = subprocess.run("docker compose version", shell=True, capture_output=True).returncode == 0
    compose = ["docker", "compose"] if is_plugin else [find_executable("docker-compose")]
    files = [word for name in ("docker-compose.yml", *overrides) for word in ("-f", project / name)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VSMM_")} | variables
    command = [*compose, *files, "--env-file", os.devnull, "config", "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))["services"]  # the output is itself a Compose file


class Container:
    def __init__(self, engine, name, service):
        self.service, self._log = service, engine.directory / f"{name}.log"
        isolated = service.get("network_mode") == "none"
        self._host_prefix = ["unshare", "--net"] if isolated else engine.network.get_command_prefix(name)
        self._sandbox_command = [
            find_executable("bwrap"),
            "--unshare-pid",
            "--unshare-uts",
            "--hostname",
            name,
            "--die-with-parent",
        ]
        self._sandbox_command += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
        self._sandbox_command += ["--perms", "1777", "--tmpfs", "/dev/shm"]
        image = engine.image if service["image"] == engine.built_image_name else None
        for path in [*SYSTEM_PATHS, *([image.directory.parent, SITE_PACKAGES] if image else [])]:
            self._mount("--ro-bind-try", path, path)
        self._mount("--ro-bind", engine.directory / "hosts", "/etc/hosts")
        for volume in service.get("volumes", []):
            source = engine.directory / "volumes" / volume["source"]  # a bind mount's is absolute
            source.mkdir(parents=True, exist_ok=True)
            target = volume["target"].replace(PREFIX, str(engine.image.directory))
            self._mount("--ro-bind" if volume.get("read_only") else "--bind", source, target)
        user, group = service["user"].split(":")
        self._sandbox_command += [
            "--chdir",
            image.workdir if image else "/",
            "setpriv",
            "--reuid",
            user,
            "--regid",
            group,
        ]
        environment = (image.environment if image else {"PATH": "/usr/bin:/bin"}) | service.get("environment", {})
        self._sandbox_command += [
            "--clear-groups",
            "env",
            "-i",
            *(f"{name}={value}" for name, value in environment.items()),
        ]
        entrypoint = service.get("entrypoint")
        if entrypoint is None:
            entrypoint = ENTRYPOINTS.get(service["image"].split(":")[0], [])
        command = [*entrypoint, *service["command"]]
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [*self._host_prefix, *self._sandbox_command, *command], stdout=log, stderr=log
            )

    def _mount(self, mode, source, target):
        for parent in reversed(Path(target).parents[:-1]):
            self._sandbox_command += [
                "--dir",
                parent,
            ]  # world-readable, unlike the parents that bwrap creates implicitly
        self._sandbox_command += [mode, source, target]

    def execute(self, *command):
        return subprocess.run(
            [*self._host_prefix, *self._sandbox_command, *command],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def is_healthy(self):
        assert self.process.poll() is None, self.read_log()
        mode, *command = self.service["healthcheck"]["test"]
        return self.execute(*(["sh", "-c"] if mode == "CMD-SHELL" else []), *command).returncode == 0

    def get_main_process(self):
        """Return the service's process: the child of the init process that bwrap starts in the container."""
        return psutil.Process(self.process.pid).children()[0].children()[0]

    def read_log(self):
        return self._log.read_bytes()[self._log_start :].decode()


class Engine:
    def __init__(self, directory, image, network):
        self.directory, self.image, self.network, self.containers = directory, image, network, {}
        self.project = directory / "project"
        for name in ("deploy", "examples"):
            shutil.copytree(ROOT / name, self.project / name)
        shutil.copy(ROOT / "docker-compose.yml", self.project)

    def up(self, **variables):
        """Start stopped services and recreate those whose definition has changed. Grafana is excluded."""
        services = {
            name: service for name, service in read_services(self.project, **variables).items() if name != "grafana"
        }
        self.built_image_name = next(service["image"] for service in services.values() if "build" in service)
        replicas = {
            name: [f"{name}-{number + 1}" for number in range(service.get("scale", 1))]
            for name, service in services.items()
        }
        hosts = ["127.0.0.1 localhost"]
        for name in services:
            hosts += [f"{self.network.addresses.get(c) or self.network.add(c)} {c} {name}" for c in replicas[name]]
        (self.directory / "hosts").write_text("\n".join(hosts) + "\n")

        dependencies = {name: service.get("depends_on", {}) for name, service in services.items()}
        start_order = list(TopologicalSorter(dependencies).static_order())
        for name in start_order:  # Compose replaces containers before it starts any
            for replica in replicas[name]:
                if self._is_running(replica) and (old_container := self.containers[replica]).service != services[name]:
                    old_container.get_main_process().terminate()
                    old_container.process.wait(TIMEOUT_SECONDS)
        for name in start_order:
            for dependency_name, dependency in dependencies[name].items():
                container = self.containers[f"{dependency_name}-1"]
                if dependency["condition"] == "service_healthy":
                    wait_until(container.is_healthy)
                if dependency["condition"] == "service_completed_successfully":
                    assert container.process.wait(TIMEOUT_SECONDS) == 0, container.read_log()
            for replica in replicas[name]:
                if not self._is_running(replica):
                    self.containers[replica] = Container(self, replica, services[name])

    def _is_running(self, name):
        return name in self.containers and self.containers[name].process.poll() is None

    def close(self):
        for container in self.containers.values():
            container.process.kill()
            container.process.wait()
