"""Metrics, logs and traces, all fed by one record of the turn."""
