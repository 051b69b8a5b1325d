"""These helpers read the GPUs out of a capacity."""


def counts(gpus):
    return [(each["type"], each["free"], each["total"]) for each in gpus]
