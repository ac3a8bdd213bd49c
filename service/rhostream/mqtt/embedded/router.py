"""The subscription table, and the routing of application messages to sessions."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from paho.mqtt.matcher import MQTTMatcher

from rhostream.mqtt.embedded.acknowledgements import Acknowledgement
from rhostream.mqtt.embedded.packets import ApplicationMessage, RetainHandling, Subscription
from rhostream.mqtt.embedded.retained import RetainedMessages
from rhostream.mqtt.embedded.sessions import AgentSession, Delivery, Session

MAX_CACHED_ROUTES = 1024


class Router:
    def __init__(self) -> None:
        self.agent_sessions: dict[str, AgentSession] = {}  # by client identifier
        self.retained_messages = RetainedMessages()
        self._subscriptions: dict[str, dict[Session, Subscription]] = {}  # by topic filter
        self._matcher: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        # Cache the matches: matching is the costliest step of a PUBLISH, and topics repeat.
        self._get_matches = lru_cache(MAX_CACHED_ROUTES)(self._match_subscriptions)

    def set_agent_sessions(self, agent_filters: Mapping[str, list[str]]) -> None:
        """Keep agent sessions for exactly these client identifiers, subscribed to their filters."""
        for client_id in self.agent_sessions.keys() - agent_filters.keys():
            self.remove_session(self.agent_sessions.pop(client_id))
        for client_id, topic_filters in agent_filters.items():
            session = self.agent_sessions.setdefault(client_id, AgentSession())
            for topic_filter in topic_filters:
                self._store_subscription(session, topic_filter, Subscription(qos=1))

    def _store_subscription(
        self, session: Session, topic_filter: str, subscription: Subscription
    ) -> None:
        session.topic_filters.add(topic_filter)
        subscriptions = self._subscriptions.setdefault(topic_filter, {})
        subscriptions[session] = subscription
        self._matcher[topic_filter] = subscriptions
        self._get_matches.cache_clear()

    def add_subscription(
        self, session: Session, topic_filter: str, subscription: Subscription
    ) -> None:
        """Add or replace a subscription, and send retained messages as its Retain Handling says."""
        handling = subscription.retain_handling
        is_new = topic_filter not in session.topic_filters
        self._store_subscription(session, topic_filter, subscription)
        if handling == RetainHandling.SEND or (handling == RetainHandling.SEND_IF_NEW and is_new):
            for message in self.retained_messages.find_messages(topic_filter):
                delivery = Delivery(
                    message,
                    qos=min(subscription.qos, message.qos),
                    retain=True,
                    subscription_ids=subscription.identifiers,
                )
                session.deliver_message(delivery, publisher=None)

    def remove_subscription(self, session: Session, topic_filter: str) -> bool:
        """Remove a subscription, and return whether it existed."""
        if topic_filter not in session.topic_filters:
            return False
        session.topic_filters.remove(topic_filter)
        del self._subscriptions[topic_filter][session]
        if not self._subscriptions[topic_filter]:
            del self._subscriptions[topic_filter], self._matcher[topic_filter]
        self._get_matches.cache_clear()
        return True

    def remove_session(self, session: Session) -> None:
        for topic_filter in list(session.topic_filters):
            self.remove_subscription(session, topic_filter)
        if isinstance(session, AgentSession):
            session.close()

    def _match_subscriptions(self, topic: str, sender: Session) -> dict[Session, Subscription]:
        """Return the sessions that subscribe to `topic`, each with its merged options."""
        matches: dict[Session, Subscription] = {}
        for subscriptions in self._matcher.iter_match(topic):
            for session, subscription in subscriptions.items():
                if not (session is sender and subscription.no_local):
                    other = matches.get(session)
                    matches[session] = other.merge_options(subscription) if other else subscription
        return matches

    def route_message(
        self, message: ApplicationMessage, sender: Session, acknowledgement: Acknowledgement | None
    ) -> None:
        for session, subscription in self._get_matches(message.topic, sender).items():
            qos = min(subscription.qos, message.qos)
            retain = message.retain and subscription.retain_as_published
            delivery = Delivery(
                message,
                qos,
                retain,
                subscription.identifiers,
                acknowledgement if qos else None,  # at QoS 0, no PUBACK would release it
            )
            session.deliver_message(delivery, sender.connection)
