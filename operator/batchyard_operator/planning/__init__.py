"""Works out from the resources which models and pools there should be."""
