"""Memory that grows for each head of a layer: pages of a cache, or recurrent states."""

from typing import NamedTuple

from tritwise.backends.webgpu.gpu import Buffer, Gpu, round_up
from tritwise.errors import DeviceError


class Bank(NamedTuple):
    """The units of some heads, as [head, unit]. Several banks let a layer outgrow one binding."""

    heads: range
    buffer: Buffer

    @property
    def params(self) -> dict[str, int]:
        return {"first_head": self.heads.start, "head_count": len(self.heads)}


class Banks:
    def __init__(self, gpu: Gpu, heads: int, unit_bytes: int, name: str, at_once: int = 1) -> None:
        self.gpu, self.heads, self.unit_bytes = gpu, range(heads), unit_bytes
        self.name, self.at_once = name, at_once
        self.most = gpu.binding_limit // unit_bytes
        self.units = 0
        self.banks: list[Bank] = []

    def reserve(self, units: int) -> None:
        """Make room for `units`, keeping what is there even if that fails."""
        if units <= self.units:
            return
        if units > self.most:
            raise DeviceError(
                f"{units:,} {self.name} exceed the {self.most:,} that {self.gpu.adapter} can bind. "
                f"Use a shorter context, fewer sequences or another device."
            )
        units = min(round_up(units, self.at_once), self.most)
        together = self.most // units
        runs = [self.heads[first : first + together] for first in self.heads[::together]]
        banks = [Bank(run, self.gpu.allocate(len(run) * units * self.unit_bytes)) for run in runs]
        if self.units:
            places = zip(self._starts(self.banks, self.units), self._starts(banks, units), strict=True)
            self.gpu.copy((*old, *new, self.units * self.unit_bytes) for old, new in places)
            self.gpu.synchronize()  # frees the old banks before the next layer's grow
        self.banks, self.units = banks, units

    def _starts(self, banks: list[Bank], units: int) -> list[tuple[Buffer, int]]:
        return [(buffer, i * units * self.unit_bytes) for run, buffer in banks for i in range(len(run))]
