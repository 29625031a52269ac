"""What the gateway records of each request, and how it shows that and the pools."""
