"""What the gateway records about requests and pools."""
