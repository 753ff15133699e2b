"""DBOS on PostgreSQL, with a workflow id, a retried step, and recovery when a worker restarts."""

from dbos import DBOS, SetWorkflowID

from benchmarks.peers.shop import ATTEMPTS, PAUSE, Tool


def set_up(shop, settings):
    DBOS(
        config={
            "name": "shop",
            "system_database_url": settings.store,
            "executor_id": settings.worker,  # On a restart it recovers its own workflows.
            "application_version": shop.account,  # Keeps scenarios from running each other's.
            "enable_otlp": False,
            "log_level": "CRITICAL",
        }
    )

    @DBOS.step(
        retries_allowed=not settings.cautious,
        max_attempts=ATTEMPTS,
        interval_seconds=PAUSE,
        should_retry=lambda error: isinstance(error, TimeoutError | ConnectionError),
    )
    def send(lines):
        return shop.send(DBOS.workflow_id, lines)

    @DBOS.workflow()
    def ship(lines):
        return send(lines)

    def call(conversation, order, lines):
        with SetWorkflowID(f"{shop.account}:{conversation}:{order}"):
            return ship(lines)

    DBOS.launch()
    return Tool(call)
