"""Properties of docker-compose.yml, as `docker compose config` resolves it."""

import re
import tomllib
from pathlib import Path

import pytest
from deploy.engine import read_services
from deploy.image import copy_context, read_instructions
from support import ROOT


@pytest.fixture(scope="module")
def defaults():
    return read_services()


def get_published_ports(services):
    return {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])}


def test_ports_bind_to_loopback_by_default(defaults):
    dashboards = {("prometheus", "127.0.0.1"), ("grafana", "127.0.0.1")}
    assert get_published_ports(defaults) == dashboards | {("learner", "127.0.0.1")}
    assert get_published_ports(read_services(VSMM_ACTORS_BIND="0.0.0.0")) == dashboards | {("learner", "0.0.0.0")}


def test_every_long_running_service_is_health_checked_unprivileged_and_has_bounded_restarts(defaults):
    assert set(defaults) == {"init", "learner", "critic", "actor", "redis", "prometheus", "grafana"}
    for name in set(defaults) - {"init"}:
        assert re.fullmatch(r"on-failure:\d+", defaults[name]["restart"])
        assert defaults[name]["healthcheck"]["test"]
        assert int(defaults[name]["user"].split(":")[0]) > 0


def test_images_are_pinned_or_built_here(defaults):
    external_images = [service["image"] for service in defaults.values() if "pull_policy" not in service]
    for image in [*external_images, dict(read_instructions())["FROM"]]:
        assert re.search(r":v?\d+\.\d+\.\d+", image)


def test_the_image_is_built_only_if_it_is_missing(defaults):
    """With the policy `build` every `up` builds, and Compose replaces each container whose image has changed."""
    built_services = [service for service in defaults.values() if service["image"] == defaults["init"]["image"]]
    assert len(built_services) == 4 and {service["pull_policy"] for service in built_services} == {"never"}
    assert read_services(VSMM_PACKAGES="a b>=1")["init"]["build"]["args"] == {"VSMM_PACKAGES": "a b>=1"}


def test_grafana_has_no_account_and_finds_its_files(defaults):
    grafana = defaults["grafana"]
    assert grafana["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    mounted = {
        str(volume["target"] / file.relative_to(volume["source"]))
        for volume in grafana["volumes"]
        for file in Path(volume["source"]).rglob("*")
    }
    assert grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"] in mounted
    assert "/etc/grafana/provisioning/datasources" in mounted


def test_the_override_gives_the_learner_a_gpu_and_changes_nothing_else(defaults):
    overridden = read_services(ROOT, "deploy/docker-compose.gpu.yml")
    [device] = overridden["learner"].pop("deploy")["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    assert overridden == defaults


def test_the_build_context_contains_every_package_and_no_other_directory(tmp_path):
    copy_context(tmp_path / "context")
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {f"vsmm.{path.name}" for path in (tmp_path / "context").iterdir() if path.is_dir()} == {
        name for name in packages if name.count(".") == 1
    }
