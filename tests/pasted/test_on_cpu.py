"""`--on-cpu`."""

import subprocess
import sys

import pytest

from torchbisect import config
from torchbisect.config.pasted.on_cpu import for_cpu, word_for_cpu
from torchbisect.model.errors import UsageError
from torchbisect.model.options import Selection

CPU = "torch.empty(0).device"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("é = f(device='cuda', b=\"cuda:1\")", "é = f(device='cpu', b=\"cpu\")"),
        ('d = f"cuda:{rank}"', 'd = "cpu"'),
        ('d = "cuda:%d" % r, "cuda:" + str(r), "cuda:{}".format(r)', 'd = "cpu", "cpu", "cpu"'),
        ('torch.device("cuda", rank)', CPU),
        ("m.cuda(0).cuda(\n  rank,\n).half()", "m.cpu().cpu(\n\n).half()"),
        ("x.to(local_rank).to(torch.half).to(y)", f"x.to({CPU}).to(torch.half).to(y)"),
        ("DDP(m, device_ids=[\nrank])", "DDP(m, device_ids=(None\n))"),
        ("init_process_group('cpu:gloo,cuda:nccl')", "init_process_group('gloo')"),
        ("f(dist.Backend.NCCL, pin_memory=True)", "f(dist.Backend.GLOO, pin_memory=False)"),
        ("if torch.cuda.is_available(): torch.cuda.set_device(r)", "if True: None"),
        ('f"{x.cuda()} {torch.cuda.get_device_name(0)}"', f'f"{{x.cpu()}} {{str({CPU})}}"'),
        ("torch.cuda.current_device() == 0 and cuda.is_available()", "0 == 0 and True"),
        ("DDP(m, [rank])", "DDP(m, None)"),
        ("f\"{ones(device='cuda')}\"", "f\"{ones(device='cpu')}\""),
        ("import torch as t\nt.cuda.amp.autocast()", "import torch as t\nt.cpu.amp.autocast()"),
    ],
)
def test_what_is_rewritten(old, new):
    assert for_cpu(old, 2) == new


@pytest.mark.parametrize(
    "source",
    [
        "# x.cuda()\nprint('cuda is off', f'cuda {n}', f'cuda{n}', f'{n}cuda')",
        'print("cuda:", value)',
        "args.cuda, torch.cuda.max_memory_allocated()",
    ],
)
def test_what_is_left_alone(source):
    assert for_cpu(source, 2) == source


def test_arguments():
    words = ["--device=cuda:0", "nccl", "--cuda", "cuda.txt"]
    assert list(map(word_for_cpu, words)) == ["--device=cpu", "gloo", "--cuda", "cuda.txt"]


def test_a_script_is_read_as_its_coding_line_says(tmp_path, monkeypatch):
    def copy_of(data):
        (tmp_path / "a.py").write_bytes(data)
        [plan] = config.plan(config.load(), Selection(("a.py",), on_cpu=True), tmp_path / "home")
        return plan.repro.script

    monkeypatch.chdir(tmp_path)
    script = copy_of("# coding: gbk\nprint(ascii('损失'), 'cuda')\n".encode("gbk"))
    assert subprocess.check_output([sys.executable, script], text=True) == f"{'损失'!a} cpu\n"
    with pytest.raises(UsageError, match="Python cannot read it"):
        copy_of("print('é', 'cuda')\n".encode("cp1252"))
