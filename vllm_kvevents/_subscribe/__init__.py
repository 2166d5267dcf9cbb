"""Follows engines: sources, discovery, repair and sockets."""
