"""Which results an export or a bundle is to hold."""

from dataclasses import dataclass

from finfarm.core import RefusedError
from finfarm.db import Store, Tuning
from finfarm.formats.dbtext import Chip, arch_name


@dataclass(frozen=True)
class Selection:
    arch: str | None = None
    num_cu: int | None = None
    model: str | None = None
    campaign: str | None = None  # by default, what `find` serves

    def wants(self, chip: Chip) -> bool:
        return (self.arch is None or arch_name(self.arch) == chip.arch) and self.num_cu in (None, chip.num_cu)

    def tunings(self, store: Store) -> list[Tuning]:
        return [
            tuning
            for tuning in store.tunings(self.campaign)
            if self.wants(Chip(tuning.card.arch, tuning.card.num_cu))
            and self.model in (None, tuning.card.name)
        ]

    def lacks(self, what: str) -> RefusedError:
        """The refusal of an empty selection, which names the filters that emptied it."""
        filters = ", ".join(f"{name} {value!r}" for name, value in vars(self).items() if value is not None)
        return RefusedError(f"there are no {what}" + (f" with {filters}" if filters else ""))
