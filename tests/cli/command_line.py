"""Reading what a command prints."""


def rows(output):
    """The lines of printed tables, with single spaces between the cells."""
    return [" ".join(line.split()) for line in output.splitlines()]
