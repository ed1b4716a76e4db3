"""Tables, plots and a page from finished runs. See docs/guides/reports.md."""
