"""What each of five ranks runs: published architectures from timm and Transformers, made small."""

import functools
import sys

import torch

from tests.torch.fit_networks import assert_matches_plain_loop
from tests.torch.module_checks import assert_one_digest, digest_of, two_and_three
from tests.torch.timm_checks import import_timm

EXAMPLES, BATCH_SIZE, LENGTH, WORDS = 13, 10, 9, 50
_TEXT = {"vocab_size": WORDS, "num_labels": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def from_timm(name, side=32, **sizes):
    def make(dropout):
        options = {"drop_rate": dropout, "drop_path_rate": dropout} | sizes
        if name.startswith(("densenet", "vgg")):
            del options["drop_path_rate"]
        module = import_timm().create_model(name, num_classes=3, **options)
        for parameter in module.parameters():  # a zero would cut off its block's gradients
            if parameter.ndim == 1 and parameter.abs().max() < 1e-4:
                parameter.data.uniform_(0.2, 0.5)
        return module, torch.randn(EXAMPLES, 3, side, side).double()

    return make


def from_transformers(kind, dropouts, **sizes):
    def make(dropout):
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]  # timm's stub
        import transformers

        config = transformers.AutoConfig.for_model(kind, **_TEXT, **sizes, **dict.fromkeys(dropouts, dropout))
        model = transformers.AutoModelForSequenceClassification.from_config(config)
        # Only the first example is padded, so that the ranks' shares differ in whether they need a mask.
        mask = torch.ones(EXAMPLES, LENGTH, dtype=torch.long)
        mask[0, 5:] = 0
        words = torch.randint(3, WORDS, mask.shape) * mask
        x = torch.utils.data.StackDataset(words=words, mask=mask)
        return Classifier(model), x

    return make


class Classifier(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, words, mask):
        return self.model(input_ids=words, attention_mask=mask).logits


def t5(dropout):
    _, x = from_transformers("bert", [], **_ENCODER)(0)
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "dropout_rate": dropout}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=WORDS, **sizes))

    class Translator(Classifier):
        def forward(self, words, mask):
            return self.model(input_ids=words, attention_mask=mask, decoder_input_ids=words[:, :4]).logits[
                :, -1
            ]

    return Translator(model), x


_BERTS = ["hidden_dropout_prob", "attention_probs_dropout_prob"]
ARCHITECTURES = {
    "resnet18_pretrained": from_timm("resnet18.a1_in1k", pretrained=True),
    "efficientnet": from_timm("test_efficientnet"),
    "mobilenetv3": from_timm("mobilenetv3_small_050"),
    "densenet": from_timm("densenet121", growth_rate=8, block_config=(2, 2)),
    "regnet": from_timm("regnety_002"),
    "convnext": from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "vit": from_timm("vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=8,
        depths=(2, 2),
        num_heads=(2, 2),
    ),
    "gmlp": from_timm("gmlp_ti16_224", img_size=32),
    "mobilevit": from_timm("mobilevit_xxs", 64),
    "levit": from_timm(
        "levit_128s", 64, img_size=64, embed_dim=(16, 32, 32), depth=(1, 1, 1), num_heads=(2, 2, 2)
    ),
    "bert": from_transformers("bert", _BERTS, **_ENCODER),
    "gpt2": from_transformers(
        "gpt2", ["resid_pdrop", "embd_pdrop", "attn_pdrop"], n_embd=16, n_layer=2, n_head=2
    ),
    "llama": from_transformers("llama", ["attention_dropout"], **_ENCODER, num_key_value_heads=1),
    "t5": t5,
}


def made(name, dropout, dtype):
    torch.manual_seed(0)
    module, x = ARCHITECTURES[name](dropout)
    return module.to(dtype).train(), torch.utils.data.StackDataset(x, torch.arange(EXAMPLES) % 3)


def gently(module):
    return torch.optim.SGD(module.parameters(), 1e-4, momentum=0.9)


def _check(name):
    def digest(comm):
        return digest_of(*made(name, 0.1, torch.float32), epochs=1, batch_size=BATCH_SIZE, comm=comm)

    place, group = list(ARCHITECTURES).index(name), two_and_three()
    if group.size % 2 == place % 2:
        module, data = made(name, 0.0, torch.float64)
        assert_matches_plain_loop(module, data, gently, 1e-8, epochs=1, batch_size=BATCH_SIZE, comm=group)
    assert_one_digest(digest, place)


for _name in ARCHITECTURES:
    globals()[f"check_{_name}"] = functools.partial(_check, _name)
