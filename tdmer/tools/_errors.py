"""The error that the command line reports in one line."""


class ToolError(ValueError):
    """A tool was asked for something that cannot be done."""
