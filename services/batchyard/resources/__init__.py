"""The typed specs that users write, and the CRDs generated from them. No I/O lives here."""
