"""Logs, metrics, traces and status, as far as several programs share them."""
