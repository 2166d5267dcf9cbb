"""Republishes an engine's events in a form that existing routers mirror exactly."""
