"""The MQTT client that the service and the SDK share, and the embedded broker."""
