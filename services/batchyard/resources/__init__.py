"""The typed specs that users write, and the CRDs that are generated from them."""
