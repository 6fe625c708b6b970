"""From two builds to the lines of Python that turn one's result into the other's."""
