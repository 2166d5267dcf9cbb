"""From streams to blocks and tokens by origin and cause."""
