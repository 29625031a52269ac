"""Works out from the resources which models and pools there should be. Nothing here does I/O.

`parsing` validates each spec on its own, and `planner` then considers them together.
"""
