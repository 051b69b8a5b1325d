import sys

import gpuhop


def train(lr):
    weight = 0.0
    for _ in range(50):
        weight -= lr * 2 * (weight - 3)
    return {"lr": lr, "loss": (weight - 3) ** 2}


for result in gpuhop.map(train, [0.001, 0.01, 0.1], on=sys.argv[1] if sys.argv[1:] else "local", yes=True):
    print(result)
