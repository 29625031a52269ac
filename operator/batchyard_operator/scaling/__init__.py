"""Decides how many replicas each stage has, and where they run."""
