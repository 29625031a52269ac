"""The GPU check: answers, faults and speed of the real stack on a GPU, with no network."""
