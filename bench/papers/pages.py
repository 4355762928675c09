def sar(n, r):
    return ""


def twin(n, r):
    return ""
