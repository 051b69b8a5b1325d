#!/usr/bin/env bash
# Shows gpuhop on this machine's CPUs, in a scratch folder, so that it leaves no jobs and no files behind.
set -eu

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$(dirname "$0")/train.py" "$scratch"
cd "$scratch"
export GPUHOP_HOME=$scratch/home GPUHOP_CONFIG=$scratch/config.toml

show() {
    printf '\n# %s\n$ gpuhop %s\n' "$1" "$2"
    eval "gpuhop $2"
}

show "A sweep" "sweep --on local --slots 4 -p lr=0.003,0.01,0.1 -p seed=0,1 -- python3 train.py --lr {lr} --seed {seed}"
show "Its results, averaged over the seeds" "report --over seed"

show "A search, which prunes the tasks that fall behind" "sweep --on local --slots 4 --samples 12 --sample-seed 1 \\
    -p 'lr=loguniform(1e-4,1)' --minimize val_loss --prune asha -- python3 train.py --lr {lr} --epochs 8"
show "Its results" "report --sort val_loss"

show "A job that will fail, started in the background" "run --on local -g 0 -d -- python3 train.py --lr 100"
gpuhop wait >/dev/null 2>&1 || true
show "Why it failed" "why"
