"""Runs the application on uvicorn."""
