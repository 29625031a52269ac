"""Other servers' APIs. Each makes a call of a body and a body of an answer, and a `Visit` does the rest."""
