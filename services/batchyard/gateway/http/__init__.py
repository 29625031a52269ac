"""The HTTP code that every route shares: reading a body, headers, responses, errors and OpenAPI."""
