"""`runai list nodes` and `runai node list`, in the shapes that the two generations' sources give them."""

from .flags import Refusal, boolean

GPU_TYPE, TOTAL = "NVIDIA-H100-80GB-HBM3", 64


def teach(site, may_list=True):
    """Adds the command of the site's generation. Only the site's own workloads count as using GPUs."""

    class Cli(site._cli):
        def commands(self):
            known = super().commands()
            if "list jobs" in known:
                return known | {"list nodes": ("node_table", {})}
            return known | {"node list": ("node_json", {"json": boolean})}

        def do_node_table(self, parsed):
            name, free = self._node()
            titles = ["NAME", "STATUS", "IP Address", "ROLE", "│ TYPE", "ALLOCATABLE", "FREE"]
            rules = ["│ ────" if "│" in title else "─" * len(title) for title in titles]
            row = [name, "Ready", "127.0.0.1", "<none>", f"│ {GPU_TYPE}", TOTAL, free]
            self.say_table([["", "", "", "", "│ GPU", "", ""], titles, rules, row])

        def do_node_json(self, parsed):
            name, free = self._node()
            row = {"name": name, "status": "Ready", "gpuInfo": {"gpuType": GPU_TYPE, "gpuCount": TOTAL}}
            row |= {"gpuAllocation": f"{TOTAL - free}/{TOTAL}", "freeGpu": str(free), "nodePool": "default"}
            self._say_json({"nodes": [row]})

        def _node(self):
            if not may_list:
                raise Refusal("You have insufficient permissions")
            name = self.workloads._kube.kubectl("get", "nodes", "-o", "jsonpath={.items[0].metadata.name}").stdout
            return name, TOTAL - int(sum(each.allocated_gpus for each in self.workloads.look().values()))

    site._cli = Cli
