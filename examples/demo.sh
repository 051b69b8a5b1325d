#!/usr/bin/env bash
set -ex
gpuhop sweep --on local --name demo -p lr=0.003,0.01,0.1 -p seed=0..3 -- python fit.py --lr {lr} --seed {seed}
gpuhop status demo
gpuhop logs demo
