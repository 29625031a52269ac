"""`batchyard serve`: the stage programs as local processes, with a supervisor in the operator's place."""
