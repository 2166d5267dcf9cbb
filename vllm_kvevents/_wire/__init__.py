"""What publishers and subscribers share: frames, sockets and the faster decoders."""
