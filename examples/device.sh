#!/usr/bin/env bash
# A device that needs only JSON and MQTT: a tank that drains, and a pump with a running cost.
# Usage: device.sh [STEPS] [PORT]
set -euo pipefail
broker_options=(-h 127.0.0.1 -p "${2:-1883}")
topic_prefix=rhostream/tank

# The broker queues this session's responses until they are fetched.
subscribe_command=(mosquitto_sub "${broker_options[@]}" -i tank-1 -c -q 1 -t "$topic_prefix/action/tank-1")
"${subscribe_command[@]}" -E

level=2
reward_field=""
for ((id = 1; id <= ${1:-200}; id++)); do
    request="{\"id\": \"$$-$id\", \"state\": {\"level\": $level}$reward_field}"
    response=""
    until [[ $response == *"\"$$-$id\""* ]]; do # a retry with the same id is idempotent
        mosquitto_pub "${broker_options[@]}" -q 1 -t "$topic_prefix/step/tank-1" -m "$request"
        response=$("${subscribe_command[@]}" -C 1 -W 5 || true)
    done

    reward=0
    if [[ $response == *'"pump"'* ]]; then
        level=3
        reward=-2
    fi
    if ((level > 0)); then level=$((level - 1)); else reward=-5; fi
    reward_field=", \"reward\": $reward"
done
