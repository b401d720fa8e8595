"""Several routers in front of a saturated fleet of modelled engines, in virtual time."""

from itertools import cycle, product
from types import SimpleNamespace

from prefix_router.cluster.response_affinity import ResponseAffinity
from prefix_router.scheduling.events import EventBus, ScheduleRequested
from prefix_router.scheduling.policies import POLICIES
from prefix_router.scheduling.scheduler import Scheduler, SchedulerOutput
from prefix_router.simulation.profile import EngineProfile
from prefix_router.simulation.runner import DEFAULT_MAX_HOLD_S, RouterVisibility, Simulation, run_simulation
from prefix_router.simulation.scoring import compute_score
from prefix_router.simulation.workloads import build_workload
from tests.replication.router_node import create_shared_state

WORKLOAD = build_workload("chat", 330, duration_s=100, seed=5)
FLEET = [EngineProfile()] * 2
SYNC_INTERVAL_S = 0.1


class RoundRobinBalancer:
    """Has the interface of one Scheduler and its registry, and distributes the requests over several."""

    def __init__(self, router_count, simulation):
        self.registry = self
        self._simulation = simulation
        self._states = dict(self._create_router() for _ in range(router_count))  # By scheduler.
        self._rotation = cycle(self._states)
        self._schedulers_by_request = {}
        self._exchange_messages()

    @property
    def queue_length(self):
        return sum(scheduler.queue_length for scheduler in self._states)

    def add_request(self, request, now):
        scheduler = self._schedulers_by_request[request] = next(self._rotation)
        return scheduler.add_request(request, now)

    def record_first_token(self, attempt, now):
        self._schedulers_by_request[attempt.request].record_first_token(attempt, now)

    def finish_attempt(self, attempt, *arguments):
        self._schedulers_by_request.pop(attempt.request).finish_attempt(attempt, *arguments)

    def schedule(self, now):
        outputs = [scheduler.schedule(now) for scheduler in self._states]
        return SchedulerOutput(
            [attempt for output in outputs for attempt in output.attempts],
            [rejection for output in outputs for rejection in output.rejections],
            min(filter(None, (output.next_schedule_at for output in outputs)), default=None),
        )

    def set_metrics(self, name, metrics, now):
        for scheduler in self._states:
            scheduler.registry.set_metrics(name, metrics, now)

    def _create_router(self):
        events = EventBus()
        scheduler = Scheduler(POLICIES["prefix"](), DEFAULT_MAX_HOLD_S, events)
        scheduler.registry.set_replicas(dict.fromkeys(self._simulation.replicas, 1.0))
        events.subscribe(ScheduleRequested, lambda event: self._simulation.schedule())
        state = create_shared_state(scheduler, events, ResponseAffinity(events))
        state.publish_outbox.is_open = True
        return scheduler, state

    def _exchange_messages(self):
        for sender in self._states.values():
            for message, receiver in product(sender.pop_messages(), self._states.values()):
                receiver.receive_message(message)
        clock = self._simulation.clock
        clock.call_at(clock.now + SYNC_INTERVAL_S, self._exchange_messages)


def test_four_routers_keep_the_goodput_of_one(monkeypatch):
    simulation = Simulation(
        WORKLOAD, POLICIES["prefix"](), FLEET, DEFAULT_MAX_HOLD_S, RouterVisibility(), 1.0
    )
    clock = simulation.clock
    virtual_time = SimpleNamespace(time=lambda: 1 + clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr("prefix_router.replication.shared_state.time", virtual_time)
    simulation.scheduler = RoundRobinBalancer(4, simulation)
    simulation.run(lambda share: None)
    four_routers = compute_score(WORKLOAD, simulation.records)
    one_router = run_simulation(WORKLOAD, "prefix", FLEET).score
    assert four_routers.goodput > 0.93 * one_router.goodput
