"""Tests a model's candidate with examples and with live traffic, and records the evidence."""
