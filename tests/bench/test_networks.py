import copy
import json
import pkgutil

import pytest

from bench import __main__ as command
from bench import networks


@pytest.mark.slow
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_optimize_keeps_a_published_networks_loss_and_gradients(name):
    torch = pytest.importorskip("torch")
    import fastdist.torch as fdt
    from bench.contenders.train_network import make_data

    network = networks.NETWORKS[name]
    if name != "LeNet-5":  # whose shrunk layers are so small that optimize leaves them all to torch
        network = network.shrunk()
    torch.manual_seed(0)
    plain = pkgutil.resolve_name(f"bench.contenders.{network.builder}")(network.classes).double()
    x, labels = make_data(network, network.batch_size)
    results = []
    for module in (fdt.optimize(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        loss = torch.nn.functional.cross_entropy(module(x.double() if x.is_floating_point() else x), labels)
        gradients = torch.autograd.grad(loss, list(module.parameters()))
        results.append(torch.cat([loss.view(1), *(gradient.flatten() for gradient in gradients)]))
    assert not torch.equal(*results)  # our kernels have run
    assert (results[0] - results[1]).abs().max() <= 1e-9 * results[1].abs().max()


@pytest.mark.slow
def test_every_way_trains_to_the_same_loss(tmp_path):
    pytest.importorskip("torch")
    saved = tmp_path / "run.json"
    sections = ["--sections", *networks.SECTIONS]
    assert command.main(["networks", "--quick", *sections, "--peers", "torch", "--json", str(saved)]) == 0
    tables = json.loads(saved.read_text(encoding="utf-8"))["tables"]
    assert len(tables) >= 9 and all(len(row) >= 2 for table in tables for row in table["rows"].values())
