"""Logs, system identification and state estimation."""
