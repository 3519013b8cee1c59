"""Starts Ray on this machine, or joins a cluster."""

import os
import platform
import secrets
import shutil
import signal
import site
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import psutil

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.processes import python_path, start_watcher

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
INLINE_BYTES = 2**20
"""Up to this size, an argument or a result travels with its call. Ray's default of 100 kB adds round trips."""
_FEWER_ROUND_TRIPS = {"RAY_max_direct_call_object_size": str(INLINE_BYTES)}
# Ray ends a process that has not reached the head for this long, by default a minute. A checkpoint may take longer.
_TIME_TO_SAVE = {"RAY_gcs_rpc_server_reconnect_timeout_s": "3600"}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name)
            else:
                os.environ[name] = value


def users_modules() -> list[str]:
    """Returns the paths of the imported top-level modules and packages that are not installed."""
    installed = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
    ]
    found = []
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType):
            continue
        spec = vars(module).get("__spec__")
        if spec is None or spec.name != name or not name.isidentifier() or name in ("reinforge", "__main__"):
            continue
        places = spec.submodule_search_locations or []
        if not places and spec.has_location:
            places = [spec.origin]
        for place in places:
            if os.path.exists(place) and not any(map(Path(place).is_relative_to, installed)):
                found.append(place)
    return found


def _as_package(path: str, folder: Path) -> str:
    """Ray ships only folders and `.py` files. Python also imports a compiled module as a package's `__init__`."""
    if not path.endswith(tuple(EXTENSION_SUFFIXES)):
        return path
    name, _, suffix = Path(path).name.partition(".")
    package = folder / name
    package.mkdir()
    shutil.copy(path, package / f"__init__.{suffix}")
    return str(package)


def _is_agent(process: psutil.Process) -> bool:
    try:
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    except psutil.Error:
        return False


def _start_here(ray: ModuleType, resources: ExitStack) -> None:
    """Starts a local Ray. Ray queries cloud metadata addresses unless it finds a certain file in the home folder."""
    if platform.system() == "Windows":
        raise SettingsError(
            "cluster.address: on Windows, a local Ray cannot be kept to this machine, or be ended with the run. "
            "Use `workers` in place of runners, or run under WSL."
        )
    home = resources.enter_context(tempfile.TemporaryDirectory())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    constants = ray._private.ray_constants
    # Ray read this setting when it was imported, which may have been earlier.
    resources.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
    constants.ENABLE_RAY_CLUSTER = False
    for_actors = {"HOME": str(Path.home()), "PYTHONPATH": python_path()}
    before = psutil.Process().children()
    with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        ray.init("local", include_dashboard=False, logging_level="error", runtime_env={"env_vars": for_actors})
    # After a SIGKILL, Ray's agents would linger for a minute.
    children = [process for process in psutil.Process().children() if process not in before]
    started = [process.pid for child in children for process in child.children() if _is_agent(process)]
    shell = resources.enter_context(start_watcher(started))
    resources.callback(shell.kill)


def _join(ray: ModuleType, address: str) -> None:
    modules = users_modules()
    try:
        # What git ignores in a package is most often its data and its compiled code.
        with tempfile.TemporaryDirectory() as folder, _environment({"RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}):
            shipped = [_as_package(path, Path(folder)) for path in modules]
            for_actors: dict[str, object] = {"env_vars": _FEWER_ROUND_TRIPS}
            # With an empty list, Ray could start no actor.
            if shipped:
                for_actors["py_modules"] = shipped
            ray.init(address, logging_level="error", runtime_env=for_actors)
    except ray.exceptions.RuntimeEnvSetupError as error:
        advice = "Install the package on every node, or list what they do not need in a .rayignore file in its folder"
        raise SettingsError(f"cluster.address: cannot ship {', '.join(modules)}. {advice}. ({error})") from None
    except ray.exceptions.AuthenticationError as error:
        advice = "Give its token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token"
        raise SettingsError(f"cluster.address: cannot sign in to {address}. {advice}. ({error})") from None
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise SettingsError(f"cluster.address: cannot join {address}: {error}") from None


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to Ray inside `with`. A program that has called `ray.init` itself keeps that connection."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
    if address == "local":
        variables |= _LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # By default Ray's actors yield the cores to any other process, the waiting trainer's threads among them.
        variables["RAY_worker_niceness"] = "0"
    else:
        variables |= _FEWER_ROUND_TRIPS | _TIME_TO_SAVE
    with ExitStack() as resources:
        ray = need("ray", "cluster", "`cluster`")
        from ray._private.authentication_test_utils import reset_auth_token_state

        # Ray keeps the mode and token that it first saw.
        resources.callback(reset_auth_token_state)
        resources.enter_context(_environment(variables))
        reset_auth_token_state()
        # Under `uv run`, Ray would move the actors into a copy of the working folder that lacks what git ignores.
        constants = ray._private.ray_constants
        resources.callback(setattr, constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)
        constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        resources.callback(ray.shutdown)
        on_term = signal.getsignal(signal.SIGTERM)
        if address == "local":
            _start_here(ray, resources)
        else:
            _join(ray, address)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)
        yield
