"""The syntax of topic names and topic filters."""

from rhostream.mqtt.embedded.packets import PacketError, ReasonCode

_MAX_TOPIC_CHARACTERS = 2**14 - 1  # even 4-byte characters then fit in 65,535 bytes
_MAX_SEPARATORS = 200  # matching uses a stack frame for each topic level


def has_wildcard(text: str) -> bool:
    return "+" in text or "#" in text


def validate_topic_name(topic: str) -> None:
    if (
        not topic
        or has_wildcard(topic)
        or len(topic) > _MAX_TOPIC_CHARACTERS
        or topic.count("/") > _MAX_SEPARATORS
    ):
        raise PacketError(
            f"a topic name must have 1 to {_MAX_TOPIC_CHARACTERS} characters, "
            f"at most {_MAX_SEPARATORS} separators and no wildcard",
            ReasonCode.TOPIC_NAME_INVALID,
        )


def is_valid_topic_filter(topic_filter: str) -> bool:
    if not topic_filter or topic_filter.count("/") > _MAX_SEPARATORS:
        return False
    levels = topic_filter.split("/")
    if levels[-1] == "#":
        levels.pop()
    return all(level == "+" or not has_wildcard(level) for level in levels)
