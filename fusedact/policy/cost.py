def fastest(problem, gpu):
    return ("triton" if gpu else "library"), "model"
