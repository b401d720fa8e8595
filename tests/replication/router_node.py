"""One router's scheduler and shared state, with messages delivered by direct calls instead of Redis."""

from types import SimpleNamespace

from prefix_router.cluster.events import ClusterChanged
from prefix_router.cluster.response_affinity import ResponseAffinity
from prefix_router.replication.shared_state import SharedState
from tests.support.scheduler_harness import SchedulerHarness


def create_shared_state(scheduler, events, response_affinity):
    cluster = SimpleNamespace(endpoints=scheduler.registry.replicas, response_affinity=response_affinity)
    state = SharedState(scheduler, cluster, events)
    events.publish(ClusterChanged())
    return state


class RouterNode(SchedulerHarness):
    """It has one replica, named r0."""

    def __init__(self):
        super().__init__(replicas=1)
        self.replica = self.registry.replicas["r0"]
        self.response_affinity = ResponseAffinity(self.events)
        self.state = create_shared_state(self.scheduler, self.events, self.response_affinity)

    def publish_to(self, receiver):
        for message in self.state.pop_messages():
            receiver.state.receive_message(message)
