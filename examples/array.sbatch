#!/bin/bash
#SBATCH --array=0-3
#SBATCH --gres=gpu:1
#SBATCH --time=00:10:00
python3 train.py --seed "$SLURM_ARRAY_TASK_ID"
