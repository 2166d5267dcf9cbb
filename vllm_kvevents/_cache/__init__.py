"""What a cache holds, and how far that knowledge can be trusted. No I/O."""
