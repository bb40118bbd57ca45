"""The settings of a server."""

import ipaddress
import re
from dataclasses import dataclass, field

from rcmodel.errors import InputError, check_ranges
from rcmodel.io.files import PathLike
from rcmodel.runtime import RuntimeSettings

MIN_TOKEN_LENGTH = 16
MEGABYTE = 1 << 20
# Labels, the operator's commands and shutdown wait for the current round, and one training step can take seconds.
DEFAULT_RUNTIME_SETTINGS = RuntimeSettings(steps_per_round=1)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 selects a free port
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()  # further names that the Host header may have
    name: str = "rcmodel"  # of the model, in the Open Inference Protocol
    replica: bool = False  # keep no state, and follow the versions that a learner publishes
    watch: PathLike | None = None
    disk_budget: int = 2048  # in megabytes, for the database of images and labels
    max_upload: int = 64  # in megabytes, per request
    max_pending: int = 128  # the number of unanswered images from which a request gets status 503
    device: str | None = None
    runtime: RuntimeSettings = DEFAULT_RUNTIME_SETTINGS

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "port": (0, 65535),
            "disk_budget": (1, 1 << 30),
            "max_upload": (1, 900),  # SQLite limits a value to 10^9 bytes
            "max_pending": (1, 4096),
        }
        check_ranges(self, ranges)
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"host={self.host!r} is not a loopback address, so a token is required; set the environment variable "
                f"RCMODEL_TOKEN to a secret of at least {MIN_TOKEN_LENGTH} characters"
            )
        if self.token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", self.token):
            raise InputError(f"token must have at least {MIN_TOKEN_LENGTH} ASCII characters and no whitespace")
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise InputError(f"name may contain only letters, digits, '_', '.' and '-', got {self.name!r}")
