"""Which kind of device a request means."""

from dataclasses import dataclass

from finfarm.core import RefusedError, Target
from finfarm.db import Store
from finfarm.db.farm import Workers
from finfarm.jobs.results import Device
from finfarm.service.api.errors import as_field_error


class NoWorkerError(RefusedError):
    """The work needs a device that no worker has ever offered."""


@dataclass(frozen=True)
class DeviceKinds:
    """The kinds of device that workers have offered, including workers that have since left."""

    kinds: list[Device]

    @staticmethod
    def of(store: Store) -> "DeviceKinds":
        kinds = sorted({(device["arch"], device["num_cu"]) for device in Workers(store.engine).devices()})
        return DeviceKinds([Device(arch=arch, num_cu=num_cu) for arch, num_cu in kinds])

    def matching(self, arch: str | None, num_cu: int | None) -> list[Device]:
        return [kind for kind in self.kinds if arch in (None, kind.arch) and num_cu in (None, kind.num_cu)]

    def choose(self, arch: str | None, num_cu: int | None) -> Device:
        """The one kind that fits. Nothing falls back to another."""
        found = self.matching(arch, num_cu)
        if not found:
            wanted = f"{arch or 'a device'}{f' with {num_cu} compute units' if num_cu else ''}"
            raise NoWorkerError(
                f"timing needs a worker with {wanted}, and the workers have {_listed(self.kinds)}: "
                "start `finfarm worker` on such a machine, or pass wait_for_worker=true to wait for one, "
                "or compile_only=true to compile with no GPU"
            )
        if len(found) > 1:
            raise RefusedError(f"name the {'num_cu' if arch else 'arch'}: the workers have {_listed(found)}")
        return found[0]

    def target(self, arch: str | None, num_cu: int | None) -> Target:
        """The target of a request that needs no device.

        What is left out is taken from the workers, as it is for tuning, so that a job's results are found.
        """
        with as_field_error("arch"):
            named = None if arch is None else Target.parse(arch, num_cu)
            kinds = self.matching(named.arch if named else None, num_cu)
            if len(kinds) == 1:
                return Target.parse(arch or kinds[0].arch, kinds[0].num_cu)
            if named is None:
                raise RefusedError(
                    "name the arch: it may be left out only where the workers have one kind of device"
                )
            return named


def _listed(kinds: list[Device]) -> str:
    return ", ".join(f"{kind.arch} with {kind.num_cu} compute units" for kind in kinds) or "none"
