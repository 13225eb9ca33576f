"""Keep each open request with a group that can run it, while replicas fail and return. No I/O."""

from aserve.core.errors import EngineError
from aserve.core.messages import Abort, Output
from aserve.llm.generation import Generation
from aserve.llm.ledger import Ledger
from aserve.llm.router import Router
from aserve.llm.supervisor import Supervisor
from aserve.llm.triage import Triage


class Dispatcher:
    """A request waits here only while no replica serves, while it is a suspect or is held."""

    def __init__(self, replicas: int) -> None:
        self.ledger = Ledger(self._release)
        self.error: EngineError | None = None  # once set, every request ends with it
        self.supervisors: list[Supervisor] = []
        self._owners: list[Supervisor] = []  # by group
        self._accepting: list[int] = []  # the groups that take any request
        self._router: Router | None = None  # one group needs none
        self._triage = Triage(replicas)
        self._on_trial: dict[Supervisor, Generation] = {}
        self._held: set[Generation] | None = None  # a set while requests are being held

    def begin(self, supervisors: list[Supervisor]) -> None:
        """Every replica has started."""
        self.supervisors = supervisors
        self._owners = [each for each in supervisors for _ in each.groups]
        if len(self._owners) > 1:
            self._router = Router([each.ready.capacity for each in self._owners])
        self.dispatch()

    def end_all(self, error: EngineError) -> None:
        self.error, self._accepting = error, []
        for generation in list(self.ledger.open):
            self.ledger.end(generation, error=error)

    def submit(self, generation: Generation) -> None:
        self.ledger.open[generation] = None
        if self.error:
            self.ledger.end(generation, error=self.error)
        elif self._held is not None:
            self._held.add(generation)
        elif self._accepting:
            self._send(generation, self._accepting)

    def refuse(self, generation: Generation, error: EngineError) -> None:
        self.ledger.open[generation] = None
        self.ledger.end(generation, error=error)

    def hold(self, *, open_ones: bool) -> None:
        """Keep new requests from the ranks until `resume`, and take back the `open_ones` too."""
        self._held = set(self.ledger.open if open_ones else ())
        for generation in self._held:
            self.ledger.release(generation, abort=True)

    @property
    def drained(self) -> bool:
        """Whether every open request is held."""
        return self.ledger.open.keys() <= (self._held or set())

    def resume(self) -> None:
        self._held = None
        self.dispatch()

    def forget_prefixes(self) -> None:
        for group in self._router.groups if self._router else ():
            group.prefixes.forget_idle()

    def abort(self, generation: Generation) -> None:
        """Harmless for a request that has ended."""
        if generation in self.ledger.open:
            self.ledger.release(generation, abort=True)
            self.ledger.end(generation)
            if self._on_trial or self._router:
                self._review()

    def take(self, output: Output) -> None:
        self.ledger.take(output)
        if self._on_trial or self._router:
            self._review()

    def waiting(self) -> int:
        return len(self.ledger.open) - len(self.ledger.submitted)

    def evacuate(self, failed: Supervisor, failure: EngineError) -> bool:
        """Move a failed replica's requests to the others. True if one is found to be the cause."""
        held = self._release_all(failed)
        if culprit := self._triage.blame(failed.load.replica, held):
            blame = f"This request brought the ranks down each time it ran, also alone. {failure}"
            self.ledger.end(culprit, error=EngineError(blame))
        self.dispatch()
        return culprit is not None

    def rejoin(self, replaced: Supervisor) -> None:
        if self._router:
            for group in replaced.groups:
                self._router.reset(group, replaced.ready.capacity)
        self.dispatch()

    def retire(self, failed: Supervisor) -> None:
        """The replica will never serve again."""
        self._release_all(failed)
        self._triage.dismiss(failed.load.replica)
        self.dispatch()

    def dispatch(self) -> None:
        """Send each suspect that is due to its replica, and all other requests to the rest."""
        ledger, previous = self.ledger, self._on_trial
        self._on_trial, self._accepting = {}, []
        for supervisor in self.supervisors:
            if supervisor.state != "ready" or self.error:
                continue
            if (suspect := self._triage.on_trial(supervisor.load.replica)) is None:
                self._accepting += supervisor.groups
                continue
            self._on_trial[supervisor] = suspect
            if (cleared := previous.get(supervisor, suspect)) is not suspect:
                ledger.release(cleared, abort=True)
            if suspect.id not in ledger.submitted:
                self._send(suspect, [*supervisor.groups])
        if self._accepting:
            suspects = self._triage.suspects()
            for generation in ledger.open:
                if generation.id not in ledger.submitted and generation not in suspects:
                    self._send(generation, self._accepting)
            self._rebalance()

    def _review(self) -> None:
        """After requests have advanced or ended, which may end a trial or make room in a group."""
        for supervisor, suspect in self._on_trial.items():
            if self._triage.on_trial(supervisor.load.replica) is not suspect:
                return self.dispatch()
        self._rebalance()

    def _rebalance(self) -> None:
        while self._router and (generation := self._router.misplaced(self._accepting)):
            self.ledger.release(generation, abort=True)
            self._send(generation, self._accepting)

    def _send(self, generation: Generation, candidates: list[int]) -> None:
        if self._held and generation in self._held:
            return
        group = self._router.place(generation, candidates) if self._router else 0
        self.ledger.assign(generation, group)
        owner = self._owners[group]
        assert owner.deployment
        owner.deployment.send(generation.submission(group - owner.groups.start))

    def _release_all(self, failed: Supervisor) -> list[Generation]:
        held = [each for each in self.ledger.submitted.values() if each.group in failed.groups]
        for generation in held:
            self.ledger.release(generation, abort=False)
        return held

    def _release(self, generation: Generation, abort: bool) -> None:
        if abort and (owner := self._owners[generation.group]).deployment:
            owner.deployment.send(Abort(generation.id, generation.group - owner.groups.start))
        if self._router:
            self._router.release(generation)
