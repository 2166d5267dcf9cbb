"""The machinery behind `schema.decode`. It is given the schema's classes, and imports none."""
