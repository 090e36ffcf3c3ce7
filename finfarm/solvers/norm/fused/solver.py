"""Both passes in one kernel, with data kept on chip between them. The solvers differ in who shares a slab."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from finfarm.core import Target
from finfarm.core.operation import P
from finfarm.core.plan import WORKSPACE, Buffer, Clear, Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.norm.tiling import Tiling, fastest, tilings
from finfarm.solvers.norm.view import BatchNormSolver, GroupNormSolver, Norm, NormSolver

MAX_STEPS = 2048  # for a thread; a longer sum is slow, and its rounding errors add up
WORDS_PER_US = 5000  # of partial totals, that the blocks of one compute unit wait for and add up


def _fewest_teams(slabs: int, most: int) -> Iterator[int]:
    """For each number of rounds, the fewest teams that take all the slabs in so many."""
    teams = 1
    while teams <= most:
        yield teams
        if teams == slabs:
            return
        teams = ceil_div(slabs, ceil_div(slabs, teams) - 1)


class Fused(NormSolver[P]):
    kernel: str
    pause_us: float
    wrong_size: str
    clustered = cooperative = False

    @abstractmethod
    def teams(self, tiling: Tiling) -> Iterable[int]:
        """The team sizes worth trying."""

    def why_not(self, problem: P, target: Target) -> str | None:
        norm = self.view(problem)
        if norm.phase is Phase.INFERENCE:
            return "inference has no statistics to compute"
        if self.clustered and not target.has("cluster"):
            return "the target has no thread-block clusters"
        if norm.three_passes:
            return "going back through an activation without saved statistics takes a third pass"
        if not (usable := self._tilings(norm, target)):
            return f"a group of {norm.group} channels is too wide for a block"
        if not any(team for tiling in usable for team in self.teams(tiling)):
            return f"the {norm.count} values of a mean are too {self.wrong_size}"
        return None

    def space(self, problem: P, target: Target) -> list[Params]:
        estimates = []
        for tiling in self._tilings(self.view(problem), target):
            for team in self.teams(tiling):
                for atomic in self._exchanges(tiling, team):
                    words_read = (
                        team * tiling.totals * tiling.per_cu if self.cooperative and not atomic else 0
                    )
                    pause_us = self.pause_us + words_read / WORDS_PER_US
                    time = tiling.estimate_us(
                        team, self._kept(tiling, team), pause_us, clustered=self.clustered
                    )
                    estimates.append((time, tiling.params(team=team, atomic=atomic)))
        return fastest(estimates)

    def _tilings(self, norm: Norm, target: Target) -> list[Tiling]:
        whole_groups = (tiling for tiling in tilings(norm, target) if tiling.tiles == 1)
        return [tiling for tiling in whole_groups if tiling.room(cooperative=self.cooperative) >= 0]

    def _kept(self, tiling: Tiling, team: int) -> int:
        return min(tiling.steps(team), tiling.room(cooperative=self.cooperative) // tiling.step_bytes)

    def _exchanges(self, tiling: Tiling, team: int) -> tuple[int, ...]:
        """The values of `atomic` worth trying: it pays where each thread would add up many partial totals."""
        many = team > 4 and team * tiling.totals >= 4 * tiling.threads
        return (0, 1) if many and not self.clustered else (0,)

    def plan(self, problem: P, target: Target, params: Params) -> Plan:
        norm, team, atomic = self.view(problem), params["team"], params["atomic"]
        tiling = Tiling.of(norm, target, params)
        kept, name = self._kept(tiling, team), f"{norm.prefix}_{self.kernel}"
        teams = tiling.slabs if self.clustered else min(tiling.slabs, tiling.resident // team)

        counters = round_up(4 * tiling.slabs, 256) if atomic else 0
        through_workspace = self.cooperative or (self.clustered and target.platform == "cpu")
        partials = tiling.partials_bytes(1 if atomic else team) if through_workspace else 0
        terms = tiling.terms_bytes(team)
        offsets = ((counters, 0), (partials, counters), (terms, counters + partials))

        build = tiling.build(
            "fused",
            team,
            NAME=name,
            TEAMS=teams,
            KEPT=kept,
            CLUSTERED=self.clustered,
            ATOMIC=atomic,
        )
        launch = Launch(
            build,
            name,
            (teams * team, 1, 1),
            tiling.threads,
            (*norm.operands(), *(Buffer(WORKSPACE, at) if size else Buffer(None) for size, at in offsets)),
            shared_bytes=kept * tiling.step_bytes,
            cluster=team if self.clustered else 1,
            cooperative=self.cooperative,
            early=not self.cooperative,
        )
        clears = [Clear(Buffer(WORKSPACE), counters + partials)] if self.cooperative else []
        trailing = tiling.parameter_gradients(build, team, counters + partials)
        return Plan((*clears, launch, *trailing), counters + partials + terms, deterministic=not atomic)


class Block(Fused[P]):
    kernel = "block"
    pause_us = 2.0
    wrong_size = "many for one block"

    def teams(self, tiling: Tiling) -> Iterable[int]:
        return [1] if tiling.steps(1) <= MAX_STEPS else []


class Cluster(Fused[P]):
    kernel = "cluster"
    pause_us = 2.2
    wrong_size = "few or too many for a cluster"
    clustered = True

    def teams(self, tiling: Tiling) -> Iterable[int]:
        return [team for team in (2, 4, 8) if team <= tiling.steps(1) <= team * MAX_STEPS]


class Team(Fused[P]):
    kernel = "team"
    pause_us = 4.5
    wrong_size = "few to share among blocks"
    cooperative = True

    def teams(self, tiling: Tiling) -> Iterable[int]:
        """The sizes that use every resident block and need the fewest rounds, from one slab at a time to all."""
        slabs, resident, steps = tiling.slabs, tiling.resident, tiling.steps(1)
        sizes = {min(resident // teams, steps) for teams in _fewest_teams(slabs, resident)}
        return sorted(sizes - {1})


class BatchNormBlock(Block[BatchNorm], BatchNormSolver):
    """A block for each channel, or for each few. No workspace."""


class BatchNormCluster(Cluster[BatchNorm], BatchNormSolver):
    """The blocks of a cluster share a channel, and exchange their sums at a hardware barrier."""


class BatchNormTeam(Team[BatchNorm], BatchNormSolver):
    """Up to the whole chip holds a channel, so even the largest are read only once."""


class GroupNormBlock(Block[GroupNorm], GroupNormSolver):
    """A block for each group of an image, or for each few."""


class GroupNormCluster(Cluster[GroupNorm], GroupNormSolver):
    """The blocks of a cluster share a group, and exchange their sums at a hardware barrier."""


class GroupNormTeam(Team[GroupNorm], GroupNormSolver):
    """Up to the whole chip holds a group, so even the largest are read only once."""
