"""Request traces in their public forms."""
