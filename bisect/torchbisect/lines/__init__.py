"""Two builds' Python, compared by syntax tree, and the edits that take one towards the other."""
