"""What the operator of a server chooses. This module needs none of the server's dependencies."""

from dataclasses import dataclass, field
from ipaddress import ip_address

from tritwise.errors import ArgumentError
from tritwise.step import MAX_SLOTS

API_KEY_VARIABLE = "TRITWISE_API_KEY"


@dataclass(frozen=True)
class Settings:
    name: str | None = None  # of the model, for clients; by default the checkpoint's
    api_key: str | None = field(default=None, repr=False)  # without one, only this machine is served
    allowed_hosts: tuple[str, ...] = ()  # names that the Host header may hold, besides localhost
    slots: int = MAX_SLOTS  # replies that are written at once
    queue: int = 256  # replies that may wait for a slot
    max_body_bytes: int = 4 << 20
    client_seconds: float = 30.0  # for a body to arrive, and for a client to take a piece of its reply

    def __post_init__(self) -> None:
        if not 1 <= self.slots <= MAX_SLOTS:
            raise ArgumentError(f"slots is {self.slots}, but must be from 1 to {MAX_SLOTS}.")
        for name, least in ("queue", 0), ("max_body_bytes", 1):
            if getattr(self, name) < least:
                raise ArgumentError(f"{name} is {getattr(self, name)}, but must be at least {least}.")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise ArgumentError("The API key must be ASCII letters, digits and punctuation, without spaces.")
        if isinstance(self.allowed_hosts, str):
            raise ArgumentError(f"allowed_hosts must be a list of names, such as [{self.allowed_hosts!r}].")


def is_loopback(address: str) -> bool:
    """Whether this IP address is the machine's own. A name never is."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
