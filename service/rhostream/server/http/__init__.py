"""The read-only HTTP server: the status page, the metrics, the probes and the JSON API."""
