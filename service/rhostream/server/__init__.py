"""The service: a worker for each agent, their supervisor, the metrics and the HTTP server."""
