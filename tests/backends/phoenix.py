"""A real Phoenix, from its own environment, since it pins much that Trueact's tests also use."""

import contextlib

import pytest

from tests.support.servers import TOOLS, answers, free_ports, workspace

PYTHON = TOOLS.parent / "phoenix" / "bin" / "python"

# Phoenix binds its gRPC port to every interface, whatever PHOENIX_HOST says, so that stays off.
_SERVE = """
import sys
from phoenix.server.grpc_server import GrpcServer

async def stay_off(self): ...
GrpcServer.__aenter__ = stay_off

from phoenix.server.main import main
sys.argv = ["phoenix", "serve"]
main()
"""


@contextlib.contextmanager
def phoenix():
    if not PYTHON.exists():
        pytest.skip("Phoenix is not in .tools/phoenix; .ci/run installs it")
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with workspace() as home:
        settings = {
            "WORKING_DIR": home.path,
            "HOST": "127.0.0.1",
            "PORT": port,
            "TELEMETRY_ENABLED": "false",
            "ALLOW_EXTERNAL_RESOURCES": "false",
            "DISABLE_AGENT_ASSISTANT": "true",
            "ENABLE_MCP_SERVER": "false",
            "ALLOWED_SANDBOX_PROVIDERS": "NONE",
        }
        variables = [f"PHOENIX_{name}={value}" for name, value in settings.items()]
        command = ["env", *variables, PYTHON, "-c", _SERVE]
        with home.serve(*command, ready=lambda: answers(f"{url}/healthz")):
            yield url
