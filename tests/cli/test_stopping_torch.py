"""A stopped task saves, with the real PyTorch, its loader workers and its launchers."""

import pytest

from stopping import add_programs, cancel_when_up

pytestmark = pytest.mark.frameworks

SAVED = ["SIGTERM", "saved", "checkpoint"]
UV = "uv run --offline --no-project"


@pytest.fixture(autouse=True)
def programs(hop):
    add_programs(hop)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("python trainer.py", []),
        ("python trainer.py", ["--warm"]),
        ("cd . && python trainer.py 2>&1 | tee log", []),
        ("bash train.sh", []),
        (f"{UV} python trainer.py", []),
    ],
)
def test_a_script_with_loader_workers_saves_and_resumes(hop, line, options):
    hop.write("train.sh", "python trainer.py\necho evaluated\n")
    assert cancel_when_up(hop, "sweep", *options, "--name", "t", "-f", hop.write("lines", line)) == {"rank0": SAVED}
    assert hop.outputs() == [["rank0 is saving"]]
    hop("resume", "t")
    assert hop.lines("events")[-1] == "rank0 resumed-after-10"


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --nproc-per-node 2 trainer.py",
        f"{UV} python -m torch.distributed.run --nproc-per-node 2 trainer.py | tee log",
        "accelerate launch --multi_gpu --num_processes 2 --main_process_port $MASTER_PORT trainer.py",
        "python trainer.py spawn",
        "python trainer.py spawn handles",
    ],
)
def test_each_rank_of_a_launcher_saves_although_another_has_ended(hop, line):
    found = cancel_when_up(hop, "run", "--", "bash", "-c", line, programs=2)
    assert (found["rank0"], found["rank1"]) == (SAVED, SAVED)


LIGHTNING = """
import os, time, lightning, torch, saver
from lightning.pytorch.callbacks import OnExceptionCheckpoint

name = f"rank{os.environ.get('LOCAL_RANK', 0)}"
saver.listen(name)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        if self.global_step == 2:
            saver.work(name)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False, callbacks=[OnExceptionCheckpoint(".")])
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 1), num_workers=1))
"""


def test_lightnings_ranks_get_one_signal_and_write_its_checkpoint(hop):
    hop.write("fit.py", LIGHTNING)
    found = cancel_when_up(hop, "run", "--", "python", "fit.py", programs=2)
    assert found == {"rank0": ["SIGTERM"], "rank1": ["SIGTERM"]}
    assert (hop.cwd / "on_exception.ckpt").exists()


IN_A_COLLECTIVE = """
import os, signal, subprocess, sys, time, saver, torch.distributed as dist
if "LOCAL_RANK" in os.environ:
    saver.listen("rank1")
    dist.init_process_group("gloo", rank=1, world_size=2)
    saver.note("rank1 up")
    for _ in range(75):
        time.sleep(0.02)
    dist.barrier()
    saver.save("rank1", 2)
else:
    child = subprocess.Popen([sys.executable, __file__], env=dict(os.environ, LOCAL_RANK="1", NODE_RANK="0"))
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    dist.init_process_group("gloo", rank=0, world_size=2)
    dist.barrier()
    child.wait()
"""


def test_a_rank_gets_one_signal_when_the_first_can_forward_it_only_after_a_collective(hop):
    hop.write("ranks.py", IN_A_COLLECTIVE)
    assert cancel_when_up(hop, "run", "--", "python", "ranks.py") == {"rank1": ["SIGTERM", "saved"]}
