"""Powertools on Valkey, with payload validation and an expiry for calls in progress."""

from types import SimpleNamespace

from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyAlreadyInProgressError
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

from benchmarks.peers.shop import Tool


def set_up(shop, settings):
    config = IdempotencyConfig(
        event_key_jmespath="[conversation, order]",
        payload_validation_jmespath="lines",
        raise_on_no_idempotency_key=True,
    )
    # Lambda's own context would give the time left until the function's timeout.
    time_left = 1000 * (config.expires_after_seconds if settings.cautious else settings.lease)
    config.register_lambda_context(SimpleNamespace(get_remaining_time_in_millis=lambda: time_left))

    @idempotent_function(
        data_keyword_argument="request",
        persistence_store=CachePersistenceLayer(url=settings.store, ssl=False),
        config=config,
        key_prefix=shop.account,
    )
    def ship(request):
        try:
            return shop.send("{conversation}:{order}".format(**request), request["lines"])
        except (TimeoutError, ConnectionError):
            if settings.cautious:
                return None  # An exception would delete the record.
            raise

    def call(conversation, order, lines):
        row_id = ship(request={"conversation": conversation, "order": order, "lines": lines})
        if row_id is None:
            raise RuntimeError("the outcome is unknown")
        return row_id

    return Tool(call, busy=(IdempotencyAlreadyInProgressError,))
