"""An example transition for an agent that has received none, and a command that publishes it."""

import json
import shlex
from typing import Any

from rhostream.mqtt.broker import BrokerConfig
from rhostream.protocol.topics import Topics
from rhostream.reporting.explanation import decode_state
from rhostream.spaces.spaces import Spaces

EXAMPLE_SOURCE = "my-device"


def build_example(spaces: Spaces, topics: Topics, broker: BrokerConfig) -> dict[str, Any]:
    """Return the example. The key `placeholders` lists the arguments that users must replace."""
    raw_state = tuple(float(field.low) for field in spaces.problem.fields)
    state = decode_state(spaces, raw_state)
    action, *_ = spaces.rules.restrict_actions(raw_state, None) or (0,)
    low, high = spaces.reward_range
    reward = {} if spaces.rules.reward else {"reward": min(max(1, low), high)}
    transition = {
        "state": state,
        "action": spaces.actions.get_label(action),
        **reward,
        "next_state": state,
    }
    message = json.dumps(transition, ensure_ascii=False)
    access_options = {"-u": "USER", "-P": "PASSWORD"} if broker.username else {}
    access_options |= {"--cafile": "CA_FILE"} if broker.tls else {}
    options = {"-h": broker.host, "-p": str(broker.port), **access_options, "-q": "1"}
    options |= {"-t": topics.get_topic("transitions", EXAMPLE_SOURCE), "-m": message}
    return {
        "topic": options["-t"],
        "message": message,
        "command": shlex.join(
            ["mosquitto_pub", *(argument for pair in options.items() for argument in pair)]
        ),
        "placeholders": list(access_options.values()),
    }
