"""How `fd.fit` reads, collates and transforms a module's examples."""

import pytest

pytest.importorskip("torch")

import torch

from tests.torch.fit_networks import bits_of, quietly
from tests.torch.job_parts import PAIRS, SHORT, Counting, X, Y, linear
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import Tagger, pad, texts


def test_collate_gets_whole_batches_and_draws_by_the_seed_and_the_step():
    def draws(seed):
        seen = []

        def collate(examples):
            seen.append((len(examples), torch.rand(()).item()))
            return pad(examples)

        quietly(Tagger(), texts(26), collate=collate, seed=seed, epochs=2, batch_size=13)
        return list(dict.fromkeys(draw for size, draw in seen if size == 13))

    assert len(draws(0)) == 4 and draws(0) == draws(0) and not set(draws(0)) & set(draws(1))


def test_a_transform_may_return_a_tensor():
    found = [
        bits_of(quietly(linear(), (X, Y), transform=transform, **SHORT))
        for transform in (lambda x, _: torch.tensor(x).flip(1), lambda x, _: x[:, ::-1])
    ]
    assert found[0] == found[1] != bits_of(quietly(linear(), (X, Y), **SHORT))


def test_one_step_on_a_large_dataset_reads_a_few_hundred_examples(tmp_path):
    data = Counting(20_000)
    model = quietly(linear(), data, max_steps=1, batch_size=32, out=tmp_path)
    assert 32 < data.reads < 400 and model.classes.tolist() == [0, 1, 2]


def test_balanced_weights_and_auto_read_a_datasets_labels():
    found = [
        quietly(linear(), data, weights="balanced", epochs="auto", max_steps=2) for data in (PAIRS, (X, Y))
    ]
    assert bits_of(found[0]) == bits_of(found[1])


@pytest.mark.parametrize("form", ["dataset", "tuple", "texts"])
def test_a_resume_on_other_content_is_refused(form, tmp_path):
    def train(shift, epochs):
        module, options = linear(), {"out": tmp_path, "resume": True, "epochs": epochs}
        if form == "texts":
            examples = [each | {"tokens": [(t + shift) % 13 for t in each["tokens"]]} for each in texts(9)]
            return quietly(Tagger(), examples, collate=pad, **options)
        return quietly(module, Counting(300, shift) if form == "dataset" else ((X + shift,), Y), **options)

    train(0, 1)
    for epochs in 1, 2:
        with pytest.raises(ValueError, match="data holds other examples"):
            train(1, epochs)
    assert len(train(0, 2).history) == 2
