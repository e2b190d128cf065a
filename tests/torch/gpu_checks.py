"""What each rank runs on a real GPU: `fit` on modules. A plain loop on that GPU is the oracle."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastdist as fd
from bench.contenders.resnet import resnet50
from fastdist._comm.agreement import gather_json
from tests.torch import jobs, module_cases, module_parts
from tests.torch.fit_networks import plain_loop, quietly, rows
from tests.torch.module_cases import WHOLE_BATCH, around
from tests.torch.module_checks import gently

# The starts of cases' names.
LOSS_READS_BESIDE = ("a_hook_fills_a_dict_that_the_loss_reads", "a_loss_for_each_example_reads")
WRITTEN_FOR_A_CPU = (
    *("buffers_that_forward_fills", "a_state_that_is_carried", "masked_logits", "packed_sequences"),
    *("noise_from_numpy", "a_detour_through_numpy", "a_mean_taken_in_numpy"),
)


@contextlib.contextmanager
def shared_folder():
    world = fd.world()
    folder = gather_json(world, tempfile.mkdtemp() if world.rank == 0 else None)[0]
    yield Path(folder)
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(folder)


def assert_case_holds(name):
    make = module_cases.CASES[name]

    def on_gpu():
        made = make()
        for part in made.module, made.loss:
            if isinstance(part, nn.Module):
                part.cuda()
        return made

    expected = on_gpu()
    if (expected.promise == WHOLE_BATCH or name.startswith(LOSS_READS_BESIDE)) and fd.world().size > 1:
        with pytest.raises(ValueError, match="needs the whole batch"):
            module_cases.fitted(on_gpu, "auto", device="gpu")
        return
    made, _, _ = module_cases.fitted(on_gpu, "auto", device="gpu")
    if not made.draws:
        module_cases.plain_loop(expected, [tensor.cuda() for tensor in rows(38)])
        assert_close(module_cases.outcome(made), module_cases.outcome(expected), rtol=0, atol=1e-9)


def check_each_module_has_a_plain_loops_result_or_an_error():
    for name in module_cases.CASES:
        try:
            if not name.startswith(WRITTEN_FOR_A_CPU):
                assert_case_holds(name)
        except BaseException as error:
            error.add_note(f"in the case {name}")
            raise


def check_random_modules_match_a_plain_loop():
    for seed in range(7):
        data, batch_size = module_parts.examples(seed)
        module = module_parts.network(seed, 0.0, torch.float64)
        expected, _, _ = plain_loop(module, data, gently, epochs=1, batch_size=batch_size)
        quietly(module, data, optimizer=gently(module), epochs=1, batch_size=batch_size, device="gpu")
        assert_close([*module.parameters()], [*expected.parameters()], rtol=0, atol=1e-8, check_device=False)


def check_a_collated_job_with_a_scheduler_and_a_metric_matches_a_plain_loop():
    module, examples, validation = jobs.Tagger(pools=True), jobs.texts(21, 0, True), jobs.texts(9, 1, True)
    expected = jobs.loop(module, examples, jobs.warmed_up, jobs.token_loss, jobs.pad)
    optimizer, scheduler = jobs.warmed_up(module)
    options = {"collate": jobs.pad, "optimizer": optimizer, "schedule": scheduler, "batch_size": 8}
    metrics = {"loss_again": lambda outputs, y: jobs.token_loss(outputs, y).item()}
    model = quietly(
        module, examples, validation=validation, metrics=metrics, epochs=2, device="gpu", **options
    )
    jobs.assert_same_weights(module.cpu(), expected, 1e-10)
    assert model.history[-1]["test_loss_again"] == pytest.approx(model.history[-1]["test_loss"])


def check_a_run_with_dropout_resumes_as_unbroken_and_its_file_opens_on_the_cpu():
    def network():
        torch.manual_seed(0)
        layers = {"drop": nn.Dropout(0.5), "memory": nn.LSTM(8, 8, batch_first=True)}
        return around(lambda self, x: self.memory(self.drop(x)[:, None])[0][:, 0], **layers).double()

    def train(**options):
        return quietly(network(), rows(38), epochs=2, batch_size=16, device="gpu", **options)

    x, whole = rows(5, 1)[0], train()
    with shared_folder() as folder:
        train(out=folder, resume=True, max_steps=2)
        resumed = train(out=folder, resume=True)
        loaded = fd.load_model(folder / "model.safetensors", network=network())
    for model in resumed, loaded:
        np.testing.assert_allclose(model.predict_proba(x), whole.predict_proba(x), 0, 1e-7)


def check_a_checkpointed_block_draws_the_same_masks_again():
    def weights(call):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())
        module = around(lambda self, x: call(self.block, x), block=block).double()
        quietly(module, rows(38), optimizer=gently(module), epochs=1, batch_size=16, device="gpu")
        return list(module.parameters())

    expected = weights(lambda block, x: block(x))
    for reentrant in False, True:
        found = weights(lambda block, x, way=reentrant: checkpoint(block, x, use_reentrant=way))
        assert_close(found, expected, rtol=0, atol=1e-10)


def check_a_last_batch_of_one_example_passes_a_batch_norm():
    model = quietly(around(lambda self, x: x).double(), rows(17), epochs=1, batch_size=16, device="gpu")
    assert model.history[-1]["step"] == 2


def check_no_two_examples_get_the_same_mask():
    masks = []

    def forward(self, x):
        if self.training:
            masks.append(self.drop(torch.ones(len(x), 256, device=x.device)))
        return x

    quietly(around(forward, drop=nn.Dropout(0.5)).double(), rows(32), epochs=1, batch_size=16, device="gpu")
    everyones = fd.world().all_gather(torch.cat(masks).cpu().numpy())
    assert len(np.unique(everyones, axis=0)) == len(everyones) == 32


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x).float()


def check_rounding_to_tf32_or_bfloat16_is_not_taken_for_mixing():
    torch.manual_seed(0)
    data = torch.randn(8, 3, 64, 64), torch.arange(8)
    torch.set_float32_matmul_precision("high")
    for module in resnet50(10), Autocast(resnet50(10)):
        with contextlib.redirect_stdout(io.StringIO()):
            model = fd.fit(module, data, max_steps=1, device="gpu")
        assert np.isfinite(model.predict_proba(data[0])).all()
    assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
