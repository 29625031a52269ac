"""All talk with Redis. Python decides, and one Lua script commits each change of state."""
