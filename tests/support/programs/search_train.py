"""An ordinary training script that only prints. It is best at lr=1e-3, and goes on from its checkpoint."""

import argparse
import math
import os
import pathlib
import time

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--seed", type=int)
parser.add_argument("--out", type=pathlib.Path)
arguments = parser.parse_args()
checkpoint = arguments.out / "epoch"
print("training on", os.uname().nodename)
for epoch in range(int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1, 9):
    while os.path.exists(os.environ["SLOW_DISK"]) and epoch == 3:
        time.sleep(0.05)
    while os.path.exists(os.environ["SLOW_START"]) and arguments.seed == 0:
        time.sleep(0.05)
    time.sleep(0.15)
    loss = abs(math.log10(arguments.lr) + 3) + 1 / epoch + arguments.seed / 1e4
    print(f"Epoch [{epoch}/8]  train loss {loss / 2:.5f}  val loss {loss:.5f}")
    (arguments.out / "new").write_text(str(epoch))
    (arguments.out / "new").replace(checkpoint)
