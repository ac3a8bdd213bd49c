"""A bound agent's sensors, meters and actuator, and the ticks that join them."""
