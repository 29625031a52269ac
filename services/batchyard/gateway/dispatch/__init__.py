"""Sends a request's items to the stages through Redis, collects the replies, and replays lost items."""
