"""One request, explained from a recording or from a request trace."""
