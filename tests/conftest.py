import gc
import os

import pytest
from support import run_redis_server

# Test files run in parallel, so each worker is limited to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with run_redis_server(tmp_path_factory.mktemp("redis")) as (url, _):
        yield url


def pytest_collection_finish():
    """The imported modules live until the end, so the garbage collector need not traverse them."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the load across workers."""
    slow_files = [
        "test_compose_up.py",
        "test_stopping.py",
        "test_ray.py",
        "test_guide.py",
        "test_services.py",
        "test_process_failures.py",
        "test_space_variants.py",
        "test_page.py",
        "test_evaluation.py",
        "test_vector.py",
        "test_plugins.py",
        "test_causes.py",
        "test_benchmark.py",
        "test_prometheus.py",
        "test_study.py",
        "test_trained.py",
        "test_diagnosis.py",
        "test_command.py",
    ]
    items.sort(key=lambda item: slow_files.index(item.path.name) if item.path.name in slow_files else len(slow_files))
