"""The servers that Batchyard is compared with. They have an environment of their own."""
