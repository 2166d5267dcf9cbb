"""An accountant's figures as text, a page, a table, a screen or metrics."""
