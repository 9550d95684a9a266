"""Operators under DDP, FSDP2 and DTensor, in two processes on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="PyTorch is not installed")


def test_two_ranks_agree_with_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("two_ranks.py")
    commands = [[sys.executable, script, rank, tmp_path / "store"] for rank in "01"]
    ranks = [subprocess.Popen(it, env=environment, stdout=subprocess.PIPE, text=True) for it in commands]
    try:
        assert [rank.communicate(timeout=300)[0].split() for rank in ranks] == [["ddp", "fsdp2", "dtensor"]] * 2
    finally:
        for rank in ranks:
            rank.kill()
