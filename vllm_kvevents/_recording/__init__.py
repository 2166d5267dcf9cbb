"""Recordings of streams. docs/recording-format.md is the specification."""
