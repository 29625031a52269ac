"""The HTTP front. It parses protocols, and never decodes media or imports a model's code."""
