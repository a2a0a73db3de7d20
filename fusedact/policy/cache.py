def lookup(problem):
    return None
