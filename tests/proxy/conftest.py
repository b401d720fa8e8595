import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from loadtests.support.servers import run_router
from tests.support.scripted_replica import run_scripted_replica


class _Expression(str):
    __repr__ = str.__str__


# Replaces the admission rule, which tests/scheduling covers, so that no test here depends on its forecasts.
QUEUE_WHEN_BUSY = {"scheduling.admission.should_start": _Expression("lambda *args: False")}


def _build_patched_environment(directory, constants):
    """An environment that starts the router with other constants. A name that is missing is logged."""
    lines = []
    for name, value in constants.items():
        lines += [f"import prefix_router.{name.rpartition('.')[0]}", f"prefix_router.{name}"]
        lines.append(f"prefix_router.{name} = {value!r}")
    (directory / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))}


@contextmanager
def _run_proxy(
    directory, names, replica_settings=None, constants=None, env=None, ready_path="/ready", **settings
):
    """`names` may map each name to its scripted replica's options, and `replica_settings` to its YAML."""
    options = names if isinstance(names, dict) else {name: {} for name in names}
    env = (env or {}) | (_build_patched_environment(directory, constants) if constants else {})
    with ExitStack() as stack:
        replicas = {name: stack.enter_context(run_scripted_replica(**options[name])) for name in options}
        replica_entries = [
            {"url": r.url, "name": name, **(replica_settings or {}).get(name, {})}
            for name, r in replicas.items()
        ]
        config = {"replicas": replica_entries, **settings}
        router = stack.enter_context(run_router(config, directory, env=env, ready_path=ready_path))
        yield SimpleNamespace(router=router, replicas=replicas, url=router.url, **replicas)
        assert "Traceback" not in router.process.read_output()
        assert "Error in sitecustomize" not in router.process.read_output()


@pytest.fixture
def start_proxy(stack, tmp_path):
    """`start_proxy("ab", **settings)`: a router over scripted replicas named a and b."""
    return lambda *args, **settings: stack.enter_context(_run_proxy(tmp_path, *args, **settings))


@pytest.fixture(scope="module")
def _module_proxy(request, tmp_path_factory):
    with _run_proxy(tmp_path_factory.mktemp("proxy"), **request.module.PROXY_SETTINGS) as proxy:
        yield proxy


@pytest.fixture
def proxy(_module_proxy):
    """One router for the whole module, configured by its PROXY_SETTINGS."""
    for replica in _module_proxy.replicas.values():
        replica.reset()
    return _module_proxy
