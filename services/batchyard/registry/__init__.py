"""From declared resources to served models. The operator and `batchyard serve` share these decisions."""
