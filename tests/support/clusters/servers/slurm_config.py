"""Slurm's configuration files."""

import os
import secrets
import shutil
import stat
from pathlib import Path

from . import machines
from .layout import NODES, Layout, write

GPUS_PER_NODE = 4

_AWKWARD = """\
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobSubmitPlugins=require_timelimit
"""


def munge_socket(layout: Layout) -> Path:
    return layout.slurm_conf.with_name("munge.sock")


def controller(layout: Layout) -> str:
    return "login" if layout.is_awkward else "localhost"


def write_all(layout: Layout) -> None:
    folder = layout.slurm_conf.parent
    password = secrets.token_hex()
    write(layout.slurm_conf, _slurm_conf(layout))
    write(folder / "slurmdbd.conf", _slurmdbd_conf(layout, password), 0o600)
    write(folder / "grant.sql", [f"GRANT ALL ON slurm.* TO slurm@'127.0.0.1' IDENTIFIED BY '{password}';"], 0o600)
    write(folder / "munge.key", secrets.token_hex(64), 0o600)
    cgroups = ["CgroupPlugin=cgroup/v1", "ConstrainRAMSpace=yes", "ConstrainSwapSpace=yes"]
    write(folder / "cgroup.conf", ["CgroupPlugin=disabled"] if layout.is_awkward else cgroups)
    write(folder / "gres.conf", [f"Name=gpu Type=h100 File={folder}/gpu[0-{GPUS_PER_NODE - 1}]"])
    for index in range(GPUS_PER_NODE):  # slurmd insists on a device for each GPU.
        os.mknod(folder / f"gpu{index}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    (folder / "bin").mkdir()  # Where the awkward logins find the commands.
    for command in machines.slurm_commands():
        shutil.copy(f"/usr/bin/{command}", folder / "bin")


def _slurm_conf(layout: Layout) -> str:
    folder = layout.slurm_conf.parent
    nodes = "\n".join(f"NodeName={node} NodeAddr={layout.address(node)} Port={layout.ports[node]}" for node in NODES)
    return f"""\
ClusterName=test
# A GPU's lock is a socket named after the node and the job, and clusters share their nodes' names and their network.
FirstJobId={layout.ports["slurmctld"] * 1000}
SlurmUser=root
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdSpoolDir=/run/slurmd

SlurmctldHost={controller(layout)}({layout.address(controller(layout))})
SlurmctldPort={layout.ports["slurmctld"]}
# Listen only on the address of the host's name.
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for its old credential to expire.
AuthInfo=socket={munge_socket(layout)},cred_expire=5

KillWait=5
MinJobAge=3600

SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

{_AWKWARD if layout.is_awkward else _accounting_and_cgroups(layout)}
GresTypes=gpu
ReturnToService=2
# The nodes claim more than the machine has.
SlurmdParameters=config_overrides
NodeName=DEFAULT Sockets=1 CoresPerSocket=16 ThreadsPerCore=1 RealMemory=64000
NodeName=DEFAULT Gres=gpu:h100:{GPUS_PER_NODE} Features=h100
{nodes}
PartitionName=gpu Nodes=ALL MaxTime=1-0 Default=YES
PartitionName=debug Nodes=n1 MaxTime=30
PartitionName=urgent Nodes=ALL PriorityTier=10 PreemptMode=OFF
"""


def _accounting_and_cgroups(layout: Layout) -> str:
    return f"""\
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobAcctGatherType=jobacct_gather/linux
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={layout.ports["slurmdbd"]}
AccountingStoragePass={munge_socket(layout)}
AccountingStorageEnforce=associations,qos
AccountingStorageTRES=gres/gpu,gres/gpu:h100
AccountingStoreFlags=job_comment
"""


def _slurmdbd_conf(layout: Layout, password: str) -> str:
    return f"""\
SlurmUser=root
PidFile={layout.slurm_conf.parent}/slurmdbd.pid
AuthInfo=socket={munge_socket(layout)}
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={layout.ports["slurmdbd"]}
CommunicationParameters=NoInAddrAny
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={layout.ports["mariadb"]}
StorageLoc=slurm
StorageUser=slurm
StoragePass={password}
"""
