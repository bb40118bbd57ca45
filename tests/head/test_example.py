import runpy

import torch


def test_example_learns(pytestconfig, capsys):
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(pytestconfig.rootpath / "examples" / "fused_loss.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.95
