"""Which results an export or a bundle is to hold."""

from dataclasses import dataclass

from finfarm.core import RefusedError
from finfarm.core.signature import UnknownProblem
from finfarm.db import Store, Tuning
from finfarm.formats.chips import Chip, arch_name, hip_count
from finfarm.jobs.results import Error


@dataclass(frozen=True)
class Selection:
    arch: str | None = None
    num_cu: int | None = None
    model: str | None = None
    campaign: str | None = None  # by default, what `find` serves

    def wants(self, chip: Chip) -> bool:
        sized = self.num_cu is None or chip.num_cu in (self.num_cu, hip_count(chip.arch, self.num_cu))
        return sized and (self.arch is None or arch_name(self.arch) == chip.arch)

    def tunings(self, store: Store) -> list[Tuning]:
        return [
            tuning
            for tuning in store.tunings(self.campaign)
            if self.wants(Chip(tuning.card.arch, tuning.card.num_cu))
            and self.model in (None, tuning.card.name)
        ]

    def unknown(self, store: Store) -> list[Error]:
        """An error for each problem that must be left out, because only its operation can say if a row is stale."""
        operations = {
            tuning.key: tuning.problem.signature.operation
            for tuning in self.tunings(store)
            if isinstance(tuning.problem, UnknownProblem)
        }
        return [
            Error(
                where=key, message=f"left out: the operation {name} is not installed, or has other fields now"
            )
            for key, name in operations.items()
        ]

    def lacks(self, what: str) -> RefusedError:
        """The refusal of an empty selection, which names the filters that emptied it."""
        filters = ", ".join(f"{name} {value!r}" for name, value in vars(self).items() if value is not None)
        return RefusedError(f"there are no {what}" + (f" with {filters}" if filters else ""))
