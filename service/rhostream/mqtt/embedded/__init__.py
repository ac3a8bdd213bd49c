"""The embedded broker: an in-memory MQTT 3.1.1 and MQTT 5 server, for trying rhostream out.

It exits with the service, so it cannot store a message durably. It therefore acknowledges a message
for an agent only after the agent has acknowledged it; until then the publisher keeps its copy.
"""
